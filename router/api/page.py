"""GET /: the status page."""

from importlib.resources import files

from starlette.requests import Request as Http
from starlette.responses import HTMLResponse, Response


async def page(http: Http) -> Response:
    return HTMLResponse(files("router").joinpath("status.html").read_text())
