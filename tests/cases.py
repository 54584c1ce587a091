"""Which cases `make test` runs. The others repeat a behaviour for more families, and run in `make test-all`."""

import pytest

from tests import checkpoints

KINDS = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3"]  # full, recurrent, window and latent caches
# Between them, every other kind of cache, and all that a hop passes on besides one hidden state.
DESIGNS = [
    "qwen4_moe",  # four streams, n-grams, and an indexer of pooled keys
    "gemma4",  # layers of two sizes, each with its rope
    "nemotron_h_latent",  # Mamba2, and layers with no cache
    "glm5_next",  # KDA, and indices that cross a hand-over
    "deepseek_v4",  # a window beside compressed caches, and experts by token id
    "minimax_m3_vl",  # blocks chosen for each head
    "mistral_large4",  # keys shared between layers, which forbids cuts
]
# Of the families that are not plain, those whose layers run on the tuned kernels alone.
TUNED = [
    "qwen4_moe",
    "qwen4_exp",
    "qwen4",
    "gemma4",
    "deepseek_v32",
    "glm_moe_dsa",
    "nemotron_h",
    "nemotron_h_latent",
    "granitemoehybrid",
    "lfm2_moe",
    "kimi_linear",
    "glm5_next",
    "deepseek_v4",
    "minimax_m3_vl",
]
# The plain models in which transformers' own code runs a part, and what a shard then reports.
FALLBACKS = {
    "deepseek_v2_grouped": ["DeepseekV2Moe: it ranks groups by their best expert (the experts stay"],
    "ernie4_5_moe": ["MoeBlock: no kernel uses its gate.moe_statics.e_score_correction_bias (the experts stay"],
    "flex_olmo": ["FlexOlmoDecoderLayer: it has no input_layernorm (the experts stay"],
    "granitemoeshared": ["DecoderLayer: no kernel uses its shared_mlp.input_linear.weight (the experts stay"],
    "hunyuan_v1_moe": ["HunYuanMoEV1Attention: no kernel uses its query_layernorm.weight"],
    "phimoe": ["PhimoeDecoderLayer: its norm is a LayerNorm (the experts stay", "head: its norm is a LayerNorm"],
}
MODELS = [*checkpoints.FAMILIES, *checkpoints.VARIANTS]


def assert_fallbacks(backend, name):
    if not backend.model.config.family.plain:
        assert bool(backend.fallbacks) == (backend.name != "transformers" and name not in TUNED), backend.fallbacks
        return
    expected = [] if backend.name == "transformers" else FALLBACKS.get(name, [])
    assert len(backend.fallbacks) == len(expected), backend.fallbacks
    for found, part in zip(backend.fallbacks, expected):
        assert part in found


def sample(cases, always, with_cuda=()):
    """All `cases` as parameters.

    Those in `with_cuda` also run where the CUDA backend has changed. The rest, unless in `always`, are exhaustive.
    """

    def marks(case):
        if case in always:
            return ()
        return pytest.mark.kernels("cuda") if case in with_cuda else pytest.mark.exhaustive

    cases = list(cases)
    assert all(case in cases for case in always)
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks(case)) for case in cases]
