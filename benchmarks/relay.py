"""Forwards TCP connections, holding each byte for a while: `relay.py SECONDS HOST:PORT=HOST:PORT ...`."""

import asyncio
import sys
import time
from contextlib import suppress


async def pipe(reader, writer, delay):
    queue = asyncio.Queue(256)

    async def deliver():
        while item := await queue.get():
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
            await writer.drain()

    with suppress(OSError):
        delivering = asyncio.create_task(deliver())
        while data := await reader.read(1 << 16):
            await queue.put((time.monotonic() + delay, data))
        await queue.put(None)
        await delivering
    writer.close()


async def main(delay, *routes):
    for route in routes:
        here, there = (address.split(":") for address in route.split("="))

        async def serve(reader, writer, there=there):
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(*there)
                await asyncio.gather(pipe(reader, far_writer, float(delay)), pipe(far_reader, writer, float(delay)))
            writer.close()

        await asyncio.start_server(serve, *here)
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
