"""The draft head on the CUDA backend, behind a CPU shard: on a GPU if there is one, else interpreted."""

from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

from shards.backends.cuda.backend import CudaBackend
from shards.runtime.predictor import Predictor
from tests import gpu, oracle
from tests.cases import sample
from tests.test_draft_head import (  # noqa: F401
    MAIN,
    OWN_FORMS,
    assert_like_mtp_model,
    assert_unchanged,
    driver,
    folder_of,
    join,
    request_of,
    rounds,
)

CASES = [(family, 0) for family in (*MAIN, *OWN_FORMS) if family not in ("qwen4", "qwen4_exp")] + [("glm4_moe", "cpu")]


@pytest.mark.parametrize(("family", "experts"), sample(CASES, [], with_cuda=[("qwen3_5_moe", 0)]))
def test_drafts_from_graphs_are_those_of_transformers(folder_of, driver, rounds, monkeypatch, family, experts):  # noqa: F811
    folder = folder_of(family)
    _, last = join(driver, folder, (0, 6), (7, 7))
    (plain,) = driver.run([request_of(oracle.prompt(18), 7, drafts=False, salt="plain")])
    driver.kill(last)
    with gpu.kernels():
        shard = gpu.load(folder, (7, 7), draft_head=True, max_step_tokens=24, experts=experts)
        drafter = shard.runner.drafter
        backend = CudaBackend(drafter.predictor.backend)
        assert not backend.fallbacks
        gpu.enable_graphs(SimpleNamespace(runner=SimpleNamespace(backend=backend)), monkeypatch)
        drafter.predictor = Predictor(shard.model.draft_head, drafter.predictor.cache, backend, shard.runner.backend)
        driver.join_shard(shard)
        (request,) = driver.run([request_of(oracle.prompt(18), 7)])
    assert any(entry.graph for entry in backend.graphs.entries.values())
    assert_like_mtp_model(folder, request, rounds)
    assert_unchanged(folder, request, plain)
