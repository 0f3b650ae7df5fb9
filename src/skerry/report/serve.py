"""Keeping a report live, on loopback."""

import functools
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from skerry.errors import InputError, RunError
from skerry.metrics.events import METRICS
from skerry.report import page
from skerry.report.history import RunMetrics, run_folders


class ReportServer(ThreadingHTTPServer):
    def __init__(self, folders: list[Path], port: int, refresh: Callable[[], None] = lambda: None) -> None:
        """`refresh` brings the folders up to date, if something must."""
        self._refresh = refresh
        self._folders = folders
        self._read = functools.lru_cache(maxsize=1)(lambda sizes: page.read_runs(folders))
        self.runs()  # Refuses a wrong folder before the port is taken.
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on port {port}: {error}. Choose another --port.") from None

    def runs(self) -> list[RunMetrics]:
        """Read again only when a file has changed in size."""
        with suppress(RunError):  # While a store is down, the page keeps what it has.
            self._refresh()
        sizes = tuple((folder, (folder / METRICS).stat().st_size) for folder in run_folders(self._folders))
        return self._read(sizes)


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer

    def do_GET(self) -> None:
        # Another site's page can point a name of its own at loopback; the Host header gives it away.
        host = self.headers.get("Host", "").partition(":")[0]
        if host not in ("127.0.0.1", "localhost"):
            self.send_error(403)
        elif self.path == "/":
            self._send(page.render(self.server.runs(), live=True), "text/html; charset=utf-8")
        elif self.path == "/data.json":
            self._send(page.page_data(self.server.runs()), "application/json")
        else:
            self.send_error(404)

    def _send(self, body: bytes, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        pass
