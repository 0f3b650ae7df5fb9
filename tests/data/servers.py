"""A web server and a stand-in for Hugging Face's Hub, on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        refusal = server.refusals and server.refusals.pop(0)
        status, headers, body = refusal or server.answer(unquote(urlsplit(self.path).path))
        if status == 200 and server.takes_ranges and (wanted := re.match(r"bytes=(\d+)-", self.headers["Range"] or "")):
            status = 206
            body = body[int(wanted[1]) :]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: server.cuts.pop(0) if server.cuts else None])

    do_HEAD = do_GET

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps(self.server.posted(urlsplit(self.path).path, asked)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Web(ThreadingHTTPServer):
    """It first gives each of its `refusals`, and hangs up on a body after each of its `cuts`."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files
        self.requests = []
        self.refusals = []
        self.cuts = []
        self.takes_ranges = True
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        if path not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"ETag": f'"{hashlib.md5(self.files[path]).hexdigest()}"'}, self.files[path]


class Hub(Web):
    """Each repository has the same commits. Those of the user `gated` are closed."""

    def __init__(self, home):
        super().__init__({})
        self.commits = {}
        switches = {"HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self.env = os.environ | switches | {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}

    def commit(self, files):
        self.commits[name := hashlib.sha1(repr(files).encode()).hexdigest()] = files
        return name

    def answer(self, path):
        if "/gated/" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        commit = next((name for name in self.commits if name in path), list(self.commits)[-1])
        files = self.commits[commit]
        if "/resolve/" in path:
            self.files = files
            status, headers, body = super().answer(path.partition("/resolve/")[2].partition("/")[2])
            return status, headers | {"X-Repo-Commit": commit}, body
        listed = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        facts = {"id": "some/thing", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(listed if "/tree/" in path else facts).encode()
