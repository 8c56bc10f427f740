"""A stand-in for the Hugging Face hub on loopback. It serves the folders `OWNER/NAME` under its root.

A folder `OWNER/NAME@COMMIT` is an earlier commit of one. `head` is that of `main`.
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
PIECE = 4 << 20
ROUTE = re.compile(
    r"/(?P<api>api/)?(?:models/|datasets/)?(?P<name>[^/]+/[^/]+)(?:/(?P<verb>[\w-]+)/(?P<revision>\w+)/?(?P<path>.*))?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.is_down, self.turned_away = False, 0
        self.head, self.gated = COMMIT, set()
        self.may_finish = threading.Event()
        """While this is not set, weights come only a little at a time."""
        self.may_finish.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.commit = self.server.head
        if self.server.is_down:
            self.server.turned_away += 1
            return self._answer(503)
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not (route and (folder := self.server.root / route["name"]).is_dir()):
            return self._answer(404, code="RepoNotFound")
        if route["name"] in self.server.gated:
            return self._answer(403, code="GatedRepo")
        if route["revision"] not in (None, "main", self.server.head):
            self.commit = route["revision"]
            if not (folder := folder.with_name(f"{folder.name}@{self.commit}")).is_dir():
                return self._answer(404, code="RevisionNotFound")
        if not (path := folder / (route["path"] or "")).exists():
            return self._answer(404, code="EntryNotFound")
        if not route["api"]:
            return self._answer(200, path.read_bytes())
        files = [
            {"type": "file", "path": file.name, "rfilename": file.name, "size": file.stat().st_size, "oid": COMMIT}
            for file in folder.iterdir()
        ]
        is_listing = route["verb"] in ("tree", "paths-info")
        about = {"id": route["name"], "sha": self.commit, "siblings": files}
        return self._answer(200, json.dumps(files if is_listing else about).encode())

    do_HEAD = do_POST = do_GET

    def _answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": self.commit}
        for name, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.end_headers()
        body *= self.command != "HEAD"
        while len(body) > PIECE and not self.server.may_finish.wait(1):
            self.wfile.write(body[:PIECE])
            body = body[PIECE:]
        self.wfile.write(body)

    def log_message(self, *_):
        pass
