"""Receives request bodies, within limits on their size, their time and their sum.

Serve gives no backpressure: it reads from a client whether or not we ask. A large body is therefore spooled to a file.
Serve still buffers what we have not yet read, which for a fast sender is most of its body. So only a few heavy bodies
may arrive at once, and the only way to stop one is to send a response.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.requests import Request as HttpRequest

from router.errors import RequestError

SMALL_BODY_BYTES = 64 << 10  # stays in memory
MAX_BODY_BYTES = 32 << 20
MAX_SPOOLED_BYTES = 2 << 30  # of all larger bodies together
LEAST_CHARGE = 1 << 20  # of a spooled body against that limit, which bounds the open files
HEAVY_BODY_BYTES = 2 << 20
MAX_ARRIVING_BYTES = 128 << 20  # of all heavier bodies that are still on their way
SILENT_SECONDS = 60.0
UPLOAD_SECONDS = 600.0
DISCARD_SECONDS = 1.0


@dataclass(eq=False)
class Upload:
    file: IO[bytes]
    size: int = 0
    charge: int = 0  # against MAX_SPOOLED_BYTES
    reserved: int = 0  # against MAX_ARRIVING_BYTES
    evicted: bool = False


class Uploads:
    def __init__(self) -> None:
        self._charged = 0
        self._arriving: dict[Upload, asyncio.Timeout] = {}  # oldest first

    @asynccontextmanager
    async def receive(self, raw_request: HttpRequest, limit: int = MAX_BODY_BYTES) -> AsyncIterator[Upload]:
        """The whole body, which is gone when the block ends."""
        with SpooledTemporaryFile(SMALL_BODY_BYTES) as file:
            upload = Upload(file)
            try:
                await self._fill(upload, raw_request, limit)
                file.seek(0)
                yield upload
            finally:
                self._charged -= upload.charge

    async def _fill(self, upload: Upload, raw_request: HttpRequest, limit: int) -> None:
        chunks = raw_request.stream()
        length = raw_request.headers.get("content-length", "")
        declared = int(length) if length.isdecimal() else None
        try:
            if declared and declared > limit:
                raise _too_large(limit)
            await self._copy(chunks, upload, declared, limit)
        except RequestError as error:
            if error.status == 413 and raw_request.headers.get("connection", "").lower() == "close":
                await _discard(chunks)
            raise
        except TimeoutError:
            if upload.evicted:
                raise _no_room() from None
            rule = f"within {UPLOAD_SECONDS:g} s, with no pause of {SILENT_SECONDS:g} s"
            raise RequestError(f"The body did not arrive {rule}.", status=408) from None

    async def _copy(self, chunks: AsyncIterator[bytes], upload: Upload, declared: int | None, limit: int) -> None:
        now = asyncio.get_running_loop().time
        deadline = now() + UPLOAD_SECONDS
        async with asyncio.timeout(SILENT_SECONDS) as timeout:
            self._arriving[upload] = timeout
            try:
                if declared and declared > HEAVY_BODY_BYTES:
                    self._reserve_arriving(upload, declared)
                async for chunk in chunks:
                    if upload.evicted:
                        raise _no_room()
                    upload.size += len(chunk)
                    if upload.size > limit:
                        raise _too_large(limit)
                    if upload.size > HEAVY_BODY_BYTES and not upload.reserved:
                        self._reserve_arriving(upload, limit)
                    if upload.size > SMALL_BODY_BYTES:
                        self._charge_spool(upload)
                    _write(upload.file, chunk)
                    timeout.reschedule(min(deadline, now() + SILENT_SECONDS))
            finally:
                del self._arriving[upload]

    def _reserve_arriving(self, upload: Upload, size: int) -> None:
        others = [each for each in self._arriving if each.reserved]
        while size + sum(each.reserved for each in others) > MAX_ARRIVING_BYTES:
            self._evict(others.pop(0))
        upload.reserved = size

    def _charge_spool(self, upload: Upload) -> None:
        charge = max(upload.size, LEAST_CHARGE)
        self._charged += charge - upload.charge
        upload.charge = charge
        while self._charged > MAX_SPOOLED_BYTES:
            oldest = next(each for each in self._arriving if each.charge)
            if oldest is upload:
                raise _no_room()
            self._evict(oldest)

    def _evict(self, upload: Upload) -> None:
        """Where room runs out, the oldest unfinished upload gives way, so that slow senders cannot keep others out."""
        self._charged -= upload.charge
        upload.charge = 0
        upload.reserved = 0
        upload.evicted = True
        if not self._arriving[upload].expired():
            self._arriving[upload].reschedule(0)


def _write(file: IO[bytes], chunk: bytes) -> None:
    try:
        file.write(chunk)
    except OSError as error:
        raise RequestError(f"The server cannot store the body: {error.strerror}.", status=503) from None


async def _discard(chunks: AsyncIterator[bytes]) -> None:
    """Drains a refused body. A client reads the response only after sending it all, which a closed socket prevents."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DISCARD_SECONDS):
            async for _ in chunks:
                pass


def _too_large(limit: int) -> RequestError:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    return RequestError(f"The body is larger than {size}.", status=413)


def _no_room() -> RequestError:
    return RequestError("Too many large bodies are on their way: try again shortly.", status=429)
