"""Keeping a report live, on loopback."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any

from skerry.errors import InputError
from skerry.metrics.events import METRICS
from skerry.report import page
from skerry.report.history import History, run_folders


class ReportServer(ThreadingMixIn, HTTPServer):
    daemon_threads = True

    def __init__(self, folders: list[Path], port: int) -> None:
        self._folders = folders
        self._read: tuple[Any, list[History]] = (None, [])
        self.runs()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on port {port}: {error}. Choose another --port.") from None

    def runs(self) -> list[History]:
        sizes = [(folder, (folder / METRICS).stat().st_size) for folder in run_folders(self._folders)]
        if sizes != self._read[0]:
            self._read = sizes, page.read_runs(self._folders)
        return self._read[1]


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer

    def do_GET(self) -> None:
        # Another site's page can point a name of its own at loopback; the Host header gives it away.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            return self.send_error(403)
        if self.path not in ("/", "/data.json"):
            return self.send_error(404)
        runs = self.server.runs()
        body = page.render(runs, live=True) if self.path == "/" else page.page_data(runs)
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8" if self.path == "/" else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        pass
