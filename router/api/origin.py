"""Web pages of other origins: which may read our answers (CORS), and how to tell a request that one has forged."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """A page sends its key in a header, so no cookies are allowed. Controls refuse these origins all the same."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),  # the SDKs send many of their own
        allow_private_network=True,
        expose_headers=("X-Request-Id", "Retry-After"),
    )


def from_another_origin(headers: Headers) -> bool:
    """Programs send none of these headers, and a page can neither forge nor remove them."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")  # "none": the user typed the address
    if origin := headers.get("origin"):
        return origin.partition("://")[2].lower() != headers.get("host", "").lower()
    # Over plain HTTP, a browser's GET for an image or a link says nothing of its page. So no such GET is trusted.
    return headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers
