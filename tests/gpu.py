"""Runs the CUDA backend on a GPU where there is one, and else on the CPU under Triton's interpreter."""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from shards.backends.cuda.backend import CudaBackend
from shards.runtime.predictor import Predictor
from tests import hops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(folder, layers=None, **options):
    """A shard on the CUDA backend, with its start-up check left out."""
    shard = hops.load(folder, layers, **dict(backend="transformers", device=DEVICE, cache_gib=0.1) | options)
    shard.runner.backend = CudaBackend(shard.reference)
    if drafter := shard.runner.drafter:
        old = drafter.predictor
        drafter.predictor = Predictor(old.head, old.cache, CudaBackend(old.backend), shard.runner.backend)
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
    interpreted = cache(interpreter.InterpretedFunction)
    builder = interpreter.interpreter_builder
    for function in (tl.sum.fn, _interpret):  # the language as Triton's own functions see it, and as ours do
        undo.callback(interpreter._patch_lang(function).restore)
    patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))  # only a debug build reads it
    patch.setattr(JITFunction, "run", lambda kernel, *args, **kwargs: interpreted(kernel.fn).run(*args, **kwargs))
    patch.setattr(
        JITFunction, "__call__", lambda kernel, *args, **kwargs: interpreted(kernel.fn).rewrite()(*args, **kwargs)
    )


def _teach_bfloat16(patch):
    """The interpreter holds bfloat16 as integers, which it multiplies as such, and it rounds toward zero."""
    builder = interpreter.InterpreterBuilder
    handle = interpreter.TensorHandle
    cast = builder.cast_impl
    dot = builder.create_dot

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


class EmulatedGraph(TorchDispatchMode):
    """A CUDA graph on the CPU: a replay repeats the captured launches and torch operations, and none of our Python.

    Each keeps the tensors and scalars that it had at the capture. So a replay goes wrong, as on a GPU, if anything
    that changes between steps does not come through the input buffers.
    """

    def __init__(self):
        super().__init__()
        self.nodes = []

    def pool(self):
        return None

    def capture_begin(self, pool, capture_error_mode):
        def record_launch(kernel, *args, run=JITFunction.run, **kwargs):
            self.nodes.append(partial(run, kernel, *args, **kwargs))

        self.capture = ExitStack()
        self.capture.enter_context(pytest.MonkeyPatch.context()).setattr(JITFunction, "run", record_launch)
        self.capture.enter_context(self)

    def capture_end(self):
        self.capture.close()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        run = partial(operation, *args, **kwargs or {})
        if operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            self.nodes.append(run)  # a capture changes no memory
            return args[0]
        captured = run()
        assert all(map(torch.is_tensor, tree_leaves(captured))), f"{operation} would synchronise during a capture"

        def rerun():
            for target, result in zip(tree_leaves(captured), tree_leaves(run())):
                if target.data_ptr() != result.data_ptr():  # not a view
                    target.copy_(result)

        self.nodes.append(rerun)
        return captured

    def replay(self):
        for node in self.nodes:
            node()


def backends_of(shard):
    """The model's, and then those of its draft head."""
    head = shard.runner.drafter and shard.runner.drafter.predictor.backend
    return [shard.runner.backend, *([head, head.mixers_only()] if head else [])]


def enable_graphs(shard, patch):
    """Makes the shard capture and replay graphs: CUDA's where there is a GPU, and else emulated ones."""
    if DEVICE == "cpu":
        patch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
        patch.setattr(torch.cuda, "Stream", object)
        patch.setattr(torch.cuda, "stream", nullcontext)
        for backend in backends_of(shard):
            backend.graphs.enabled = backend.capturable
            backend.inputs.min_decode_programs = 16  # a GPU's idle programs would take the interpreter long
