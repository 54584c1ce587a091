"""Which cases `make test` runs. The others repeat a behaviour for more families, and run in `make test-all`."""

import pytest

KINDS = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3"]  # full, recurrent, window and latent caches


def sample(cases, always):
    """All `cases` as parameters. Those that are not in `always` are marked exhaustive."""
    cases = list(cases)
    assert all(case in cases for case in always)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=() if case in always else pytest.mark.exhaustive
        )
        for case in cases
    ]
