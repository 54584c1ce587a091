"""A control's row in the table of routes: its body is read for it, and it answers as SGLang's controls do."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.endpoint import Endpoint
from router.api.http import Body, error_body, json_response, parse
from router.api.uploads import Uploads
from router.errors import RequestError

MAX_CONTROL_BYTES = 16 << 20  # enough to list every tensor of the largest models


def control(
    uploads: Uploads, path: str, schema: type[Body], act: Callable[[Body], Awaitable[str]], summary: str
) -> Endpoint:
    """`act` returns the answer's message."""

    async def handler(raw_request: HttpRequest) -> Response:
        async with uploads.receive(raw_request, MAX_CONTROL_BYTES) as upload:
            data = upload.file.read()
        try:
            message = await act(await asyncio.to_thread(parse, data, schema))
        except RequestError as error:
            return json_response({"success": False, "message": error.message} | error_body(error), error.status)
        return json_response({"success": True, "message": message})

    return Endpoint("POST", path, handler, summary, schema)
