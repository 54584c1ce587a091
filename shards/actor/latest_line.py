"""Keeps the latest line of a log, so that a worker that is loading can say how far it has come."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

MAX_LENGTH = 300


class LatestLine(logging.Handler):
    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()[:MAX_LENGTH]

    @contextmanager
    def following(self, logger: logging.Logger) -> Iterator[None]:
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
            self.text = ""
