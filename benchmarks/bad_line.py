"""A proxy that delays, cuts and silences connections to one server. `BadLine` starts and steers it.

With `login` it is an HTTPS proxy, which wants CONNECT and that user and password first.
"""

import asyncio
import base64
import json
import os
import random
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

CHUNK = 1 << 16


class BadLine:
    """`delay` is in seconds each way, and `cuts` the chance of each chunk, in either direction."""

    def __init__(self, listen: str, target: str, *, login: str = "") -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__, listen, target, login],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.set()

    def set(self, **faults: float) -> dict[str, int]:
        """Changes `delay`, `cuts` or `silent`, and gives the chunks and cuts so far."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps(faults), file=self._process.stdin, flush=True)
        counts: dict[str, int] = json.loads(self._process.stdout.readline())
        return counts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


class _Proxy:
    def __init__(self, target: str, login: str) -> None:
        self.faults: dict[str, Any] = {"delay": 0, "cuts": 0, "silent": False}
        self.counts = {"chunks": 0, "cuts": 0}
        self._target, self._login, self._rng = target, login, random.Random(0)
        self._tasks: set[object] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = [writer]
        self._tasks.add(task := asyncio.current_task())  # which the loop holds only weakly
        with suppress(OSError, EOFError, ExceptionGroup, asyncio.CancelledError):
            await asyncio.sleep(2 * self.faults["delay"])  # as TCP's own handshake would take
            if not self._login or await self._tunnel(reader, writer):
                host, port = self._target.rsplit(":", 1)
                far_reader, far_writer = await asyncio.open_connection(host, int(port))
                ends.append(far_writer)
                async with asyncio.TaskGroup() as tasks:
                    for source, sink in ((reader, far_writer), (far_reader, writer)):
                        queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)
                        tasks.create_task(self._take(source, queue))
                        tasks.create_task(self._give(queue, sink))
        for end in ends:
            end.close()
        self._tasks.discard(task)

    async def _tunnel(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        head = await reader.readuntil(b"\r\n\r\n")
        allowed = head.startswith(f"CONNECT {self._target} ".encode())
        allowed &= b"Basic " + base64.b64encode(self._login.encode()) + b"\r\n" in head
        status = b"200 OK" if allowed else b"407 Proxy Authentication Required"
        writer.write(b"HTTP/1.1 %s\r\n\r\n" % status)
        return allowed

    async def _take(self, source: asyncio.StreamReader, queue: "asyncio.Queue[Any]") -> None:
        while True:
            data = await source.read(CHUNK)
            await queue.put((asyncio.get_running_loop().time() + self.faults["delay"], data))
            if not data:
                return

    async def _give(self, queue: "asyncio.Queue[Any]", sink: asyncio.StreamWriter) -> None:
        lost = False
        while True:
            due, data = await queue.get()
            await asyncio.sleep(due - asyncio.get_running_loop().time())
            if lost := lost or self.faults["silent"]:  # and neither end is ever told
                if data:
                    continue
                return
            self.counts["chunks"] += 1
            if is_cut := bool(data) and self._rng.random() < self.faults["cuts"]:
                self.counts["cuts"] += 1
                data = data[: self._rng.randrange(len(data))]
            sink.write(data)
            await sink.drain()
            if is_cut or not data:
                raise EOFError


async def _main(listen: str, target: str, login: str) -> None:
    proxy, (host, port) = _Proxy(target, login), listen.rsplit(":", 1)
    await asyncio.start_server(proxy.serve, host, int(port))
    while line := await asyncio.to_thread(sys.stdin.readline):
        proxy.faults |= json.loads(line)
        print(json.dumps(proxy.counts), flush=True)
    os._exit(0)  # without unwinding each connection


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
