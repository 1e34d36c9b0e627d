http:
  routers:
    web:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [release]
      service: backend
  middlewares:
    release:
      headers:
        customResponseHeaders: {X-Release: "@RELEASE@"}
  services:
    backend:
      loadBalancer:
        servers: [{url: "http://@BACKEND@"}]
