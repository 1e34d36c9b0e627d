apiVersion: v1
kind: ConfigMap
metadata:
  name: nginx
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    events {}
    http {
      access_log off;
      client_body_temp_path /tmp/body;
      fastcgi_temp_path /tmp/fastcgi;
      proxy_temp_path /tmp/proxy;
      scgi_temp_path /tmp/scgi;
      uwsgi_temp_path /tmp/uwsgi;
      server {
        listen @PORT@;
        return 200 "@VERSION@";
      }
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nginx
spec:
  selector:
    matchLabels: {app: nginx}
  template:
    metadata:
      labels: {app: nginx}
      annotations:
        # `inject` would choose overlap. Most tests are about the order of exclusive mode.
        nodebaton.io/mode: exclusive
        # nginx finishes its requests on QUIT, and drops them on TERM.
        nodebaton.io/stop-signal: QUIT
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nginx
          image: @IMAGE@
          command: [nginx, -e, stderr, -c, /etc/nginx/nginx.conf]
          env:
            - {name: VERSION, value: "@VERSION@"}
          ports:
            - {name: http, containerPort: @PORT@}
          readinessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nginx}
      volumes:
        - name: config
          configMap: {name: nginx, defaultMode: 0644}
