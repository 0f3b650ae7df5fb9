"""Serving objects over HTTP: a coordinator's folder, or an island's own updates. `client.py` is the other end.

GET    /                       {"heartbeat_timeout": SECONDS}
GET    /list?prefix=           {KEY: BYTES}
GET    /object/KEY?limit=      the object, 404, or 413 if it is larger
GET    /object/KEY?start=&stop=
PUT    /object/KEY             with `If-None-Match: *`, 412 if the key is taken
DELETE /object/KEY
"""

import asyncio
import logging
import socket
import threading
from collections.abc import Awaitable, Callable

from aiohttp import web

from skerry.config.diloco import join_address
from skerry.diloco.transport.secret import Credentials
from skerry.errors import InputError, Unavailable
from skerry.storage.bucket import Objects, Oversized

RangeReader = Callable[[str, int, int], memoryview | None]
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_OBJECT = r"/object/{key:[\w-]+(?:/[\w-]+)*}"
"""No key can lead out of a folder."""
_LARGEST_OBJECT = 1 << 29
_IDLE_SECONDS = 75.0
_QUIET = logging.Logger("skerry.server", logging.CRITICAL)
"""A port on the internet gets requests of every kind, and a traceback for each would fill the disk."""


@web.middleware
async def _errors_as_statuses(request: web.Request, handler: _Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Oversized as error:
        return web.Response(status=413, text=str(error))
    except Unavailable as error:
        return web.Response(status=403 if error.denied else 503, text=str(error))


def _found(content: memoryview | None) -> web.Response:
    return web.Response(status=404) if content is None else web.Response(body=content.tobytes())


def range_routes(read_range: RangeReader) -> list[web.RouteDef]:
    """All that an island serves."""

    async def get(request: web.Request) -> web.Response:
        span = int(request.query["start"]), int(request.query["stop"])
        return _found(await asyncio.to_thread(read_range, request.match_info["key"], *span))

    return [web.get(_OBJECT, get)]


def store_routes(objects: Objects, heartbeat_timeout: float) -> list[web.RouteDef]:
    (ranges,) = range_routes(objects.get_range)

    async def about(request: web.Request) -> web.Response:
        return web.json_response({"heartbeat_timeout": heartbeat_timeout})

    async def list_keys(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(objects.sizes, request.query["prefix"]))

    async def get(request: web.Request) -> web.StreamResponse:
        if "limit" not in request.query:
            return await ranges.handler(request)
        return _found(await asyncio.to_thread(objects.get, request.match_info["key"], int(request.query["limit"])))

    async def put(request: web.Request) -> web.Response:
        key = request.match_info["key"]
        body = await request.read()
        if "If-None-Match" not in request.headers:
            await asyncio.to_thread(objects.put, key, body)
        elif not await asyncio.to_thread(objects.create, key, body):
            return web.Response(status=412)
        return web.Response()

    async def delete(request: web.Request) -> web.Response:
        await asyncio.to_thread(objects.delete, [request.match_info["key"]])
        return web.Response()

    return [
        web.get("/", about),
        web.get("/list", list_keys),
        web.get(_OBJECT, get),
        web.put(_OBJECT, put),
        web.delete(_OBJECT, delete),
    ]


def listen(host: str, port: int, fix: str) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise InputError(f"cannot listen on {join_address(host, port)}: {reason}. {fix}") from None


class Server:
    """It runs on a thread of its own. With `credentials` it answers only those who have the secret."""

    def __init__(self, listener: socket.socket, routes: list[web.RouteDef], credentials: Credentials | None) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="skerry-server")
        self._thread.start()

        async def start() -> web.AppRunner:
            app = web.Application(client_max_size=_LARGEST_OBJECT, middlewares=[_errors_as_statuses])
            app.add_routes(routes)
            runner = web.AppRunner(
                app, access_log=None, logger=_QUIET, keepalive_timeout=_IDLE_SECONDS, shutdown_timeout=0.5
            )
            await runner.setup()
            await web.SockSite(runner, listener, ssl_context=credentials.tls(True) if credentials else None).start()
            return runner

        self._runner = asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
