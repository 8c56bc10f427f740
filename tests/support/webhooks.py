"""A real HTTP server that takes alerts, unless it is down."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Webhooks(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.taken, self.refused, self.down = f"http://127.0.0.1:{self.server_port}", [], 0, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def at(self, path):
        return [body for where, body in self.taken if where == path]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, down = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.down
        if down:
            self.server.refused += 1
        else:
            self.server.taken.append((self.path, body))
        self.send_response(503 if down else 200)
        self.end_headers()

    def log_message(self, *_):
        pass
