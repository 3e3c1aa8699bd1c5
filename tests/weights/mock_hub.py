"""A hub on loopback, which the real client downloads from."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_accepted"
DROP = "drop the connection"


class Hub(ThreadingHTTPServer):
    """`repositories` maps an id to a folder. `faults` maps the end of a path to the answers to give first."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.faults, self.gated, self.private, self.asked = {}, {}, set(), set(), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def downloads(self, ending):
        return [path for method, path in self.asked if method == "GET" and path.endswith(ending)]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append((self.command, path))
        if fault := next((left.pop(0) for end, left in hub.faults.items() if left and path.endswith(end)), None):
            return None if fault == DROP else self.answer(fault)
        name, route, revision, file = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", path).groups()
        known = self.headers["authorization"] == f"Bearer {TOKEN}"
        if name not in hub.repositories or (name in hub.private and not known):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision != "main" and len(revision) != len(COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.repositories[name]
        files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
        if route == "revision":
            siblings = [{"rfilename": each} for each in files]
            return self.answer(200, body=json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        if route == "tree":
            tree = [{"type": "file", "path": each, "size": files[each].stat().st_size, "oid": "0"} for each in files]
            return self.answer(200, body=json.dumps(tree).encode())
        if name in hub.gated and not known:  # anyone may list a gated repository
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        content = files[file].read_bytes()
        return self.answer(200, {"X-Repo-Commit": revision, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        """Keep quiet: `asked` is the log."""
