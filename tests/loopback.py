"""A small HTTP server on loopback, for tests of clients."""

import threading
from contextlib import contextmanager
from http.server import HTTPServer


@contextmanager
def served(handler_class):
    """Yields its URL."""
    with HTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
