"""An HTTP server that answers each POST of a JSON object after 100 ms, in a process of its own."""

import asyncio
import contextlib
import subprocess
import sys

import uvloop

from benchmarks.steps import WAIT

_REPLY = b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{"id": 7}'


class _Connection(asyncio.Protocol):
    """It parses nothing, so that it leaves the processor to the client."""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        # The bodies are flat objects, so only a request's last byte is a closing brace.
        if data.endswith(b"}"):
            asyncio.get_running_loop().call_later(WAIT, self.answer)

    def answer(self):
        if not self.transport.is_closing():
            self.transport.write(_REPLY)


async def _serve():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextlib.contextmanager
def slow_server():
    """Gives its URL."""
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/"
        finally:
            server.kill()


if __name__ == "__main__":
    uvloop.run(_serve())
