"""Jobs for tests/test_helpers.py. The fork server imports this module, so it stays light."""

import os
import sys
import time


class Bare:
    def warm_up(self):
        pass


def echo(context, data):
    return data


def modules(context, data):
    return {name for name, module in sys.modules.items() if module}


def spin(context, data):
    while True:
        pass


def sleep(context, seconds, data):
    time.sleep(seconds)
    return "awake"


def allocate(context, size, data):
    return len(bytearray(size))


def answer_with(context, size, data):
    return bytes(size)


def die(context, signal, data):
    os.kill(os.getpid(), signal)


def fail(context, data):
    raise KeyError(data)
