"""A stand-in for ZeroGPU's scheduler, on loopback."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Call:
    route: str
    parameters: dict
    time: float


class Scheduler(ThreadingHTTPServer):
    """`idle` lets a warm worker be reused. `refusal`, a status and a body, replaces the grant."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.idle, self.refusal, self.calls = f"http://127.0.0.1:{self.server_port}", True, None, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def received(self, route, since=0):
        return [call for call in self.calls[since:] if call.route == route]

    @property
    def workers(self):
        """Only a cold worker calls /allow."""
        return [int(call.parameters["pid"]) for call in self.received("/allow")]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url, scheduler = urlsplit(self.path), self.server
        scheduler.calls.append(Call(url.path, dict(parse_qsl(url.query)), time.monotonic()))
        status, body = 200, {}
        if url.path == "/schedule":
            grant = {
                "idle": scheduler.idle,
                "nvidiaIndex": 0,
                "nvidiaUUID": "0",
                "allowToken": str(len(scheduler.calls)),
            }
            status, body = scheduler.refusal or (200, grant)
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        """Keep quiet: `calls` is the log."""
