"""GET /: the status page."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.requests import Request as HttpRequest
from starlette.responses import HTMLResponse, Response

HTML = files("router.api").joinpath("status.html").read_text(encoding="utf-8")


def _digest(tag: str) -> str:
    (content,) = re.findall(f"<{tag}>(.*?)</{tag}>", HTML, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


# Only the page's own script and style run, and trusted types make the browser refuse any string as markup.
POLICY = (
    f"default-src 'none'; script-src {_digest('script')}; style-src {_digest('style')}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def page(raw_request: HttpRequest) -> Response:
    return HTMLResponse(HTML, headers=HEADERS)
