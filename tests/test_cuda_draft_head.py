"""The draft head on the CUDA backend, behind a CPU shard: on a GPU if there is one, else interpreted."""

import pytest

pytest.importorskip("triton")

from router.scheduling.draft_count import DraftCount
from shards.backends.cuda import recording
from shards.protocol.messages import BLOCK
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
def test_drafts_from_graphs_are_those_of_transformers(folder_of, driver, rounds, monkeypatch, caplog, family, experts):  # noqa: F811
    monkeypatch.setattr(recording, "DRAFTING_TOKENS", 1)
    folder = folder_of(family)
    _, last = join(driver, folder, (0, 6), (7, 7))
    (plain,) = driver.run([request_of(oracle.prompt(18), 6, drafts=False, salt="plain")])
    driver.kill(last)
    monkeypatch.setattr(DraftCount, "choose", lambda self, requests: 2)
    with gpu.kernels():
        shard = gpu.load(folder, (7, 7), draft_head=True, max_step_tokens=24, max_num_seqs=1, experts=experts)
        gpu.enable_graphs(shard, monkeypatch)
        _, head, mixer = gpu.backends_of(shard)
        head.inputs.min_context = max(head.inputs.min_context, 2 * BLOCK)
        shard.warm_up(context=2 * BLOCK)
        driver.join_shard(shard)
        (request,) = driver.run([request_of(oracle.prompt(18), 6)])
    assert "failed" not in caplog.text
    assert bool(head.fallbacks) == (family == "mellum")  # which has no description, and so no graphs
    if not head.fallbacks:
        assert any(entry.is_permanent and entry.runs for entry in head.graphs.entries.values())
        assert any(entry.runs for entry in mixer.graphs.entries.values())
    assert_like_mtp_model(folder, request, rounds)
    assert_unchanged(folder, request, plain)
