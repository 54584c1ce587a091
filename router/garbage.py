"""Keeps Python's garbage collector off the path of a token, in the router and the front ends."""

import gc

YOUNG_OBJECTS = 10_000  # more than one step makes, so those die before any collection sees them


def settle_garbage_collector() -> None:
    """For the end of a process's start."""
    gc.freeze()  # or each full collection would walk all that was imported, and pause every stream
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()
