"""One row of the table of routes."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.http import OPENAI, Dialect

Handler = Callable[[HttpRequest], Awaitable[Response]]


class Endpoint(NamedTuple):
    methods: str  # separated by spaces, as are the paths
    paths: str
    handler: Handler
    summary: str = ""  # this and the next three are for /openapi.json
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    media_type: str = "application/json"  # of the response
    dialect: Dialect = OPENAI  # of its errors
    generates: bool = False  # each call then gets a log line and a trace
