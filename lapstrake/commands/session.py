"""The HTTP client of all commands, and the benchmark's reader of server-sent events.

It is aiohttp, which Ray Serve brings. At 320 streams httpx took five times the CPU time for an event (250 µs against
52), which is more than the server takes to send it, so `lapstrake bench` would have measured itself.
"""

from collections.abc import AsyncIterator

import aiohttp

READ_BUFFER_BYTES = 8 << 20  # aiohttp refuses a line of more than twice this


def open_session(key: str | None, timeout: float | None = None, proxy: str | None = None) -> aiohttp.ClientSession:
    """`timeout` is for connecting and for each read. aiohttp drops the key at a redirect to another origin."""
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        proxy=proxy,
        read_bufsize=READ_BUFFER_BYTES,
    )


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Each event's data, unparsed. OpenAI servers put an event on one line."""
    async for line in response.content:
        if line.startswith(b"data:"):
            yield line.removeprefix(b"data:").strip()
