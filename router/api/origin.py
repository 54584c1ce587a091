"""Tells a request that a foreign web page made a browser send (cross-site request forgery)."""

from starlette.datastructures import Headers


def from_another_origin(headers: Headers) -> bool:
    """Programs send none of these headers, and a page can neither forge nor remove them."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")  # "none": the user typed the address
    if origin := headers.get("origin"):
        return origin.partition("://")[2].lower() != headers.get("host", "").lower()
    # Over plain HTTP, a browser's GET for an image or a link says nothing of its page. So no such GET is trusted.
    return headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers
