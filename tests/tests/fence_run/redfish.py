"""A Redfish BMC with two systems, on a free port of the address in its argument. It prints the port.

Its state is in the working directory: SYSTEM.off exists while a system is off, and while
`forbidden` exists no reset is allowed. SYSTEM.uuid holds a system's UUID. `quirk` names what
it does for the next few requests after a reset, and `resets` lists those that it carried out.
"""
import base64
import http.server
import json
import pathlib
import socket
import ssl
import sys

SYSTEMS = "/redfish/v1/Systems"
LOGIN = "Basic " + base64.b64encode(b"admin:hunter2").decode()
UNSETTLED_REQUESTS = 6


def read(name):
    file = pathlib.Path(name)
    return file.read_text() if file.exists() else None


class Bmc(http.server.BaseHTTPRequestHandler):
    unsettled = 0

    def quirk(self):
        Bmc.unsettled -= 1
        return read("quirk") if Bmc.unsettled >= 0 else None

    def do_GET(self):
        quirk = self.quirk()
        if self.headers["Authorization"] != LOGIN:
            return self.answer(401, {})
        if quirk == "mute":
            return self.answer(200, None)
        if self.path == "/redfish/v1":
            self.answer(200, {"Systems": {"@odata.id": SYSTEMS}})
        elif self.path == SYSTEMS:
            self.answer(200, {"Members": [{"@odata.id": f"{SYSTEMS}/{name}"} for name in ("one", "two")]})
        else:
            power = "Off" if self.off_mark().exists() else "On"
            self.answer(200, {
                "PowerState": "Powering" + power if quirk == "transitional" else power,
                "UUID": read(self.off_mark().with_suffix(".uuid")),
                "Actions": {"#ComputerSystem.Reset": {"target": f"{self.path}/Reset"}},
            })

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if pathlib.Path("forbidden").exists():
            return self.answer(403, {})
        is_off = request["ResetType"] == "ForceOff"
        if self.quirk() == "refuses-on" or is_off == self.off_mark().exists():
            return self.answer(409, {})
        Bmc.unsettled = UNSETTLED_REQUESTS
        with open("resets", "a") as resets:
            print(request["ResetType"], file=resets)
        if is_off:
            self.off_mark().touch()
        else:
            self.off_mark().unlink(missing_ok=True)
        self.answer(200, {})

    def off_mark(self):
        return pathlib.Path(self.path.split("/")[4] + ".off")

    def answer(self, status, body):
        body = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
if ":" in sys.argv[1]:
    http.server.HTTPServer.address_family = socket.AF_INET6
server = http.server.HTTPServer((sys.argv[1], 0), Bmc)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
