"""A stand-in for the Hugging Face hub on loopback. It serves the folders `OWNER/NAME` under its root."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
ROUTE = re.compile(
    r"/(?P<api>api/)?(?:models/|datasets/)?(?P<name>[^/]+/[^/]+)(?:/(?P<verb>[\w-]+)/\w+/?(?P<path>.*))?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.is_down, self.turned_away = False, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            self.server.turned_away += 1
            return self._answer(503)
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not (route and (folder := self.server.root / route["name"]).is_dir()):
            return self._answer(404, code="RepoNotFound")
        if not (path := folder / (route["path"] or "")).exists():
            return self._answer(404, code="EntryNotFound")
        if not route["api"]:
            return self._answer(200, path.read_bytes())
        files = [
            {"type": "file", "path": file.name, "rfilename": file.name, "size": file.stat().st_size, "oid": COMMIT}
            for file in folder.iterdir()
        ]
        is_listing = route["verb"] in ("tree", "paths-info")
        about = {"id": route["name"], "sha": COMMIT, "siblings": files}
        return self._answer(200, json.dumps(files if is_listing else about).encode())

    do_HEAD = do_POST = do_GET

    def _answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass
