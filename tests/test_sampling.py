"""The sampler, against transformers' logits processors."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from shards.backends import pinned
from shards.protocol.messages import NOT_FINITE, Sampling
from shards.runtime.history import History
from shards.runtime.logit_processors import SampleRequest
from shards.runtime.logprobs import queue_prompt_scores
from shards.runtime.sampling import queue_samples, sample
from tests import late_copies

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HISTORY = [3, 4, 4, 9, 9, 9, 11]


@pytest.fixture(params=["at once", "late"] if DEVICE == "cpu" else ["on the GPU"])
def copies(request, monkeypatch):
    """On a CPU, a test also takes the GPU's way through the sampler."""
    return late_copies.emulate(monkeypatch) if request.param == "late" else None


def score_prompt(rows, ids, sampling):
    downloads = pinned.Downloads(rows.device)
    read = queue_prompt_scores(rows, ids, sampling, downloads)
    downloads.wait()
    return read()


def logits(size=40, spread=2.0):
    return torch.randn(1, size, generator=torch.Generator().manual_seed(1)) * spread


def expected(row, sampling):
    ids = torch.tensor([HISTORY])
    row = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, row) / sampling.temperature
    warpers = [TopKLogitsWarper(sampling.top_k or row.shape[1]), TopPLogitsWarper(sampling.top_p)]
    for warper in (*warpers, MinPLogitsWarper(sampling.min_p)):
        row = warper(ids, row)
    return row.softmax(-1)[0].numpy()


def draw(row, sampling, count=1):
    return sample(
        row.repeat(count, 1).to(DEVICE),
        [SampleRequest(sampling, len(HISTORY) + at, 2, History(HISTORY, 2)) for at in range(count)],
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"repetition_penalty": 2.0},
        {"temperature": 1.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_draws_follow_transformers_distribution(fields):
    sampling = Sampling(**fields, report_kept=True)
    probs, tokens = expected(logits(), sampling), draw(logits(), sampling, 3000)
    assert sorted(tokens[0].kept) == np.flatnonzero(probs).tolist()
    shares = np.bincount([token.id for token in tokens], minlength=40) / 3000
    assert (abs(shares - probs) <= 4.5 * np.sqrt(probs / 3000) + (probs > 0) / 3000).all()


@pytest.mark.parametrize("top_p", [0.0, 0.02, 0.5, 0.99])
def test_top_p_over_a_flat_vocabulary(copies, top_p):
    row, sampling = logits(5000, 0.5), Sampling(top_p=top_p, report_kept=True)
    assert len(set(draw(row, sampling)[0].kept) ^ set(np.flatnonzero(expected(row, sampling)))) <= (top_p > 0.1)
    assert not copies or copies.num_waits == 1 + (top_p == 0.99)  # which takes more than the candidates


def test_a_draw_depends_on_seed_and_position_alone():
    alone = [token.id for token in draw(logits(), Sampling(seed=5), 20)]
    others = [Sampling(temperature=0), Sampling(top_k=3, seed=1), Sampling(top_p=0.5)]
    for at, token in enumerate(alone):
        requests = [
            SampleRequest(each, len(HISTORY) + at, 2, History(HISTORY, 2)) for each in (*others, Sampling(seed=5))
        ]
        assert sample(logits().repeat(4, 1).to(DEVICE), requests)[-1].id == token
    assert alone != [token.id for token in draw(logits(), Sampling(seed=6), 20)]


def test_rows_with_other_settings_or_no_numbers_do_not_disturb_each_other(copies):
    odd = np.full(160, 0xAAAAAAAA, np.uint32).view(np.int32)
    settings = [
        dict(top_p=0.99),
        dict(top_k=100, top_p=0.5),
        dict(temperature=0, repetition_penalty=3.0),
        dict(min_p=0.5),
        {},
        dict(temperature=0.3, logit_bias={4: 9.0}, frequency_penalty=1.0),
        dict(top_k=1),
        dict(stop_ids=frozenset(range(4000)), min_tokens=9, logprobs=2, scale_logprobs=True),
    ]
    samplings = [Sampling(**fields, seed=seed, report_kept=True) for seed in range(5) for fields in settings]
    requests = [
        SampleRequest(each, len(HISTORY), 2, History(HISTORY, 2), odd if each.seed == 3 else None) for each in samplings
    ]
    rows = torch.randn(len(requests), 5000, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    rows[4] = rows[2, 7] = rows[7, 4500] = torch.nan
    rows[8, 1], rows[9] = torch.inf, -torch.inf
    for at, (row, one, token) in enumerate(zip(rows.clone(), requests, sample(rows, requests))):
        (alone,) = sample(row[None], [one])
        assert (token.id == NOT_FINITE) == (at in (2, 4, 7, 8, 9))
        assert one.allowed is None or token.id % 2
        assert token[:3] == alone[:3] and np.array_equal(token.kept, alone.kept)


def test_no_setting_reads_a_value_before_the_wait(monkeypatch):
    """Tensors on the meta device hold no values, so any read raises."""
    stream = late_copies.emulate(monkeypatch)
    history = History(HISTORY, 2)
    everything = Sampling(
        top_p=0.9,
        min_p=0.1,
        frequency_penalty=1,
        repetition_penalty=2,
        logit_bias={1: 1.0},
        logprobs=2,
        scale_logprobs=True,
        report_kept=True,
        logprob_ids=(3,),
        prompt_logprobs=1,
        allowed_ids=bytes([255] * 5),
        bad_words=((7,),),
    )
    requests = [SampleRequest(each, 7, 2, history) for each in (everything, Sampling(temperature=0), Sampling(top_k=2))]
    rows = torch.empty(3, 40, device="meta")
    downloads = pinned.Downloads(rows.device)
    queue_samples(rows, requests, downloads)
    queue_prompt_scores(rows, [1, 2, 3], everything, downloads)
    assert stream.queued and not stream.num_waits


def test_a_prompt_token_under_logits_that_are_not_finite_gets_no_logprob():
    rows = logits().repeat(3, 1)
    rows[0, 5], rows[1, 5] = torch.nan, torch.inf
    tokens = score_prompt(rows.to(DEVICE), [1, 2, 3], Sampling(logprobs=1))
    assert [token.id for token in tokens] == [NOT_FINITE, NOT_FINITE, 3]


@pytest.mark.parametrize("fields", [{"top_p": 0.7}, {"top_k": 5, "temperature": 0.5}, {"min_p": 0.1}, {}])
def test_logprobs_are_normalised_over_the_kept_ids_where_those_are_reported(copies, fields):
    sampling = Sampling(**fields, report_kept=True, logprobs=2, scale_logprobs=True)
    probs = expected(logits(), sampling)
    for token in draw(logits(), sampling, 20):
        for id, logprob in ((token.id, token.logprob), *token.top):
            assert np.exp(logprob) == pytest.approx(probs[id], abs=1e-6)


def test_counts_follow_a_history_whose_drafts_are_taken_back():
    choose = random.Random(0)
    tokens = [choose.randrange(200) for _ in range(100)]
    history = History(tokens, 90)
    for _ in range(300):
        position, new = len(tokens) - choose.randrange(3), [choose.randrange(200) for _ in range(3)]
        tokens[position:] = new
        history.write(position, new)
        end = len(tokens) - choose.randrange(3)
        assert sorted(history.seen(end)) == sorted(set(tokens[:end]))
        assert dict(zip(*history.generated(end))) == Counter(tokens[90:end])


def test_penalties_count_the_answer_only_and_logprobs_are_raw_unless_scaled(copies):
    fields = dict(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={0: 3.0}, temperature=2.0, logprobs=40)
    adjusted = logits()[0]
    adjusted[[4, 9, 11, 0]] += torch.tensor([-0.75, -1.75, -0.75, 3.0])
    for scaled, row in ((False, logits()[0]), (True, adjusted / 2)):
        (token,) = draw(logits(), Sampling(**fields, scale_logprobs=scaled))
        assert [value for _, value in sorted(token.top)] == pytest.approx(row.log_softmax(-1).tolist(), abs=1e-5)
        assert token.logprob == dict(token.top)[token.id]


def test_stop_tokens_wait_for_min_tokens():
    best, second = logits()[0].topk(2).indices.tolist()
    tokens = draw(logits(), Sampling(temperature=0, stop_ids=frozenset([best]), min_tokens=6), 2)
    assert [token.id for token in tokens] == [second, best]


def test_bad_words_are_banned_as_transformers_bans_them():
    words = ((7,), (11, 5), (9, 11, 6), (9, 8), (4, 11, 2), (9, 9, 9, 11, 1))
    banned = NoBadWordsLogitsProcessor([list(word) for word in words])(torch.tensor([HISTORY]), logits())[0].isinf()
    begun_in_the_prompt = (4, 4, 9, 9, 9, 11, 0)
    (token,) = draw(logits(), Sampling(bad_words=(*words, begun_in_the_prompt), report_kept=True))
    assert sorted(set(range(40)) - set(token.kept)) == banned.nonzero()[:, 0].tolist() == [1, 5, 6, 7]


def test_only_allowed_ids_are_drawn():
    mask = np.packbits(np.isin(np.arange(40), [3, 17, 39]), bitorder="little").tobytes()
    assert draw(logits(), Sampling(allowed_ids=mask, report_kept=True))[0].kept.tolist() == [3, 17, 39]


def test_named_tokens_get_their_logprobs_at_sampled_and_prompt_positions(copies):
    rows = torch.randn(3, 40, generator=torch.Generator().manual_seed(2))
    logprobs = rows.log_softmax(-1)
    named = [(5, 0, 5), (), (39,)]
    requests = [SampleRequest(Sampling(logprobs=0, logprob_ids=ids), 7, 2, History(HISTORY, 2)) for ids in named]
    for row, token in enumerate(sample(rows.clone().to(DEVICE), requests)):
        assert token.named == pytest.approx(logprobs[row, list(named[row])].tolist(), abs=1e-5)
    sampling = Sampling(logprobs=4, prompt_logprobs=1, logprob_ids=(8, 2))
    for row, token in enumerate(score_prompt(rows.to(DEVICE), [1, 2, 3], sampling)):
        assert token.named == pytest.approx(logprobs[row, [8, 2]].tolist(), abs=1e-5)
        assert (len(token.top), token.rank) == (1, 1 + rows[row].argsort(descending=True).tolist().index(token.id))
