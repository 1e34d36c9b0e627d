"""A Redfish BMC with two systems, on a free port of loopback, which it prints.

Its state is in the working directory: SYSTEM.off exists while a system is off, and while
`forbidden` exists no reset is allowed.
"""
import http.server
import json
import pathlib
import ssl

SYSTEMS = "/redfish/v1/Systems"


class Bmc(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/redfish/v1":
            self.answer(200, {"Systems": {"@odata.id": SYSTEMS}})
        elif self.path == SYSTEMS:
            self.answer(200, {"Members": [{"@odata.id": f"{SYSTEMS}/{name}"} for name in ("one", "two")]})
        else:
            self.answer(200, {
                "PowerState": "Off" if self.off_mark().exists() else "On",
                "Actions": {"#ComputerSystem.Reset": {"target": f"{self.path}/Reset"}},
            })

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if pathlib.Path("forbidden").exists():
            return self.answer(403, {})
        if request["ResetType"] == "ForceOff":
            self.off_mark().touch()
        else:
            self.off_mark().unlink(missing_ok=True)
        self.answer(200, {})

    def off_mark(self):
        return pathlib.Path(self.path.split("/")[4] + ".off")

    def answer(self, status, body):
        body = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
server = http.server.HTTPServer(("127.0.0.1", 0), Bmc)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
