"""The errors of a shard."""


class SetupError(ValueError):
    """A setting, model or checkpoint cannot be served. The message is one sentence that says what to change."""


class StaleStep(RuntimeError):
    """A step was cancelled, or does not continue what the shard has computed. It changed nothing."""


class NoKernel(Exception):
    """A block has a shape or a feature that a backend's kernels lack, so transformers' own runs."""
