"""A GPU's asynchronous copies, on the CPU: a download arrives only when its stream is waited for.

So reading one too early gives nonsense, and so does writing to its source meanwhile.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shards.backends import pinned


class CopyStream(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.queued = []
        self.num_waits = 0

    def wait_stream(self, other):
        pass

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is torch.ops.aten.copy_.default, f"{operation} on the stream for copies"
        self.queued.append(partial(operation, *args, **kwargs or {}))
        return args[0]

    def synchronize(self):
        self.num_waits += 1
        while self.queued:
            self.queued.pop(0)()


class Event:
    def __init__(self, enable_timing):
        pass

    def record(self, stream):
        pass

    def elapsed_time(self, end):
        return 0.0


def emulate(patch):
    """Returns the stream, which counts the waits."""

    def spoiled(shape, dtype, device):
        return torch.full(shape, torch.nan if dtype.is_floating_point else 77).to(dtype)

    stream = CopyStream()
    patch.setattr(pinned, "is_asynchronous", lambda device: True)
    patch.setattr(pinned, "empty", spoiled)
    patch.setattr(pinned, "_copy_stream", lambda device: stream)
    patch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=lambda: None))
    patch.setattr(torch.cuda, "stream", lambda chosen: chosen if chosen is stream else nullcontext())
    patch.setattr(torch.cuda, "Event", Event)
    return stream
