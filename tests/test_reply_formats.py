"""Every format, by turns that a small template of it writes. checks/ does the same with the published templates."""

import random
import re
from itertools import pairwise

import pytest

from tests.dialects import parse
from tests.reply_templates import TEMPLATES
from tests.turns import FORCED_TURNS, TOOLS, TURNS, containers_as_json, model_of, write

each_template = pytest.mark.parametrize("name", TEMPLATES)
each_vocabulary = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
PIECE = re.compile(r"(<[^<>]*>|\[[A-Z_/]+\]|[\n{}\"])")


@each_template
@each_vocabulary
def test_a_turn_is_read_back(name, has_tokens):
    model = model_of(TEMPLATES[name], has_tokens)
    assert (model.format.name, model.format.calls_tools) == (name.split()[0], True)
    for case, turn in TURNS.items():
        written = write(model.source, case).turn
        assert (written.reasoning, written.calls[:1]) == (turn.reasoning, turn.calls[:1])
        model.check_reading(case)


@each_template
@each_vocabulary
def test_a_grammar_admits_the_formats_own_calls(name, has_tokens):
    for case in FORCED_TURNS:
        model_of(TEMPLATES[name], has_tokens).check_forcing(case, containers_as_json)


@each_template
def test_calls_can_go_beside_a_response_format(name):
    assert model_of(TEMPLATES[name], True).format.reads_own_spelling


def garble(draw, replies):
    """Whole turns, with pieces of markup lost, repeated or moved."""
    pieces = [piece for reply in draw.sample(replies, draw.randint(1, 2)) for piece in PIECE.split(reply) if piece]
    for _ in range(draw.randint(0, 4)):
        at = draw.randrange(len(pieces))
        other = draw.choice([draw.choice(pieces), draw.choice(pieces), " " * draw.randint(31, 33), "\n", "<", "x"])
        pieces[at : at + draw.randint(0, 1)] = [other] if draw.random() < 0.6 else [""]
    return "".join(pieces)


@each_template
def test_the_cuts_do_not_matter(name, rounds=30):
    source = TEMPLATES[name]
    format = model_of(source, True).format
    turns = [write(source, case) for case in TURNS]
    draw = random.Random(name)
    for _ in range(rounds):
        text = garble(draw, [each.reply + each.end * (each.end.startswith("<|")) for each in turns])
        cut_off = draw.random() < 0.3
        text = text[: draw.randrange(len(text) + 1)] if cut_off else text
        cuts = [0, *sorted(draw.randrange(len(text) + 1) for _ in range(8)), len(text)]
        forced = draw.random() < 0.2
        blocking, *streamed = (
            parse(format.parser(turns[0].prompt, TOOLS, forced, stream_calls=pieces != [text]), pieces, cut_off)
            for pieces in ([text], text, [text[start:end] for start, end in pairwise(cuts)])
        )
        assert streamed == [blocking, blocking], text


@each_template
@pytest.mark.parametrize("forced", [False, True])
def test_a_limit_never_leaves_a_call_short_of_arguments(name, forced):
    source = TEMPLATES[name]
    format = model_of(source, True).format
    for case in ("two calls", "markup in a string"):
        prompt, reply, _, turn = write(source, case)
        for end in range(len(reply)):
            _, _, calls = parse(format.parser(prompt, TOOLS, forced, stream_calls=True), [reply[:end]], cut_off=True)
            assert calls == list(turn.calls[: len(calls)]), reply[:end]


@each_template
def test_one_tag_lost_or_doubled_gives_the_call_that_was_meant_or_none(name):
    source = TEMPLATES[name]
    format = model_of(source, True).format
    prompt, reply, _, turn = write(source, "reasoning, text and two calls")
    for tag in re.finditer(r"(?:\]<\]minimax\[>\[)?<[^<>\s][^<>\n]*>\n?|\[(?:TOOL_CALLS|ARGS)\]", reply):
        for slip in ("", tag.group() * 2):
            text = reply[: tag.start()] + slip + reply[tag.end() :]
            _, _, calls = parse(format.parser(prompt, TOOLS), [text])
            assert all(call in turn.calls for call in calls), text


def test_solars_call_ids_are_what_its_prompt_describes():
    assert re.fullmatch("[a-z0-9]{10}", model_of(TEMPLATES["solar"], True).format.call_id("moor", 0))
