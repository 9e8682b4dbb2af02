"""A stand-in for Hugging Face on loopback, which serves a tiny Breeze under the published names."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from comfy_int8.models.breeze.download import WEIGHTS
from comfy_int8.models.breeze.files import COMPANIONS, REPOSITORY


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.removeprefix(f"/{REPOSITORY}/resolve/main/")
        if name not in self.server.files:
            return self.send_error(404)
        data = self.server.files[name]
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        self.send_response(206 if start else 200)
        self.send_header("ETag", f'"{self.server.tag(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        if self.server.announces_sizes:
            self.send_header("Content-Length", str(len(data) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        if self.command == "GET":
            self.server.fetched.append((name, start))
            self.wfile.write(self.server.damage(data)[start:])
        return None

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {name: (folder / name).read_bytes() for name in COMPANIONS}
        server.files[WEIGHTS[0]] = (folder / "model-int8-convrot.safetensors").read_bytes()
        server.fetched, server.damage = [], lambda data: data
        server.announces_sizes, server.tag = True, hashlib.sha256
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
