"""Runs the CUDA backend on a GPU where there is one, and else on the CPU under Triton's interpreter."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from shards.backends.cuda.backend import CudaBackend
from tests import hops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(folder, layers=None, **options):
    """A shard on the CUDA backend, with its start-up check left out."""
    shard = hops.load(folder, layers, **dict(backend="transformers", device=DEVICE, cache_gib=0.1) | options)
    shard.runner.backend = CudaBackend(shard.reference)
    return shard


@contextmanager
def kernels():
    """What TRITON_INTERPRET=1 does, but for a while: that variable is read once, when torch imports Triton."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as undo, np.errstate(all="ignore"):
        if DEVICE == "cpu":
            _interpret(patch, undo)
            _teach_bfloat16(patch)
        yield


def _interpret(patch, undo):
    """Swaps the language for the interpreter's once, not at every call, which would take most of the time."""
    twin, builder = cache(interpreter.InterpretedFunction), interpreter.interpreter_builder
    for function in (tl.sum.fn, _interpret):  # the language as Triton's own functions see it, and as ours do
        undo.callback(interpreter._patch_lang(function).restore)
    patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))  # only a debug build reads it
    patch.setattr(JITFunction, "run", lambda kernel, *args, **kwargs: twin(kernel.fn).run(*args, **kwargs))
    patch.setattr(JITFunction, "__call__", lambda kernel, *args, **kwargs: twin(kernel.fn).rewrite()(*args, **kwargs))


def _teach_bfloat16(patch):
    """The interpreter holds bfloat16 as integers, which it multiplies as such, and it rounds toward zero."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(self, x, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(x), target)
        return handle(torch.tensor(widened(x).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    patch.setattr(builder, "cast_impl", rounded)
    patch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))
