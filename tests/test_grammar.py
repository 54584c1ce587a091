import json
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from router.errors import RequestError
from router.text.replies import constraint as constraints
from router.text.replies.formats import ReplyFormat
from router.text.replies.grammar import Grammars
from tests.dialects import DIALECTS, EOS, MOOR, TOOLS, byte_tokenizer, detokenise, granite, model, parse

VOCAB = 300  # more than any of the tokenizers has, and no multiple of 32
NAMED = {"type": "function", "function": {"name": "moor"}}
LOG = {
    "type": "object",
    "properties": {
        "wind": {"enum": ["calm", "gale"]},
        "depths": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
        "note": {"type": ["string", "null"], "pattern": "^[a-c]{1,4}$"},
    },
    "required": ["wind", "depths"],
    "additionalProperties": False,
}


@cache
def grammars(name):
    tokenizer, format = model(name)
    return Grammars(tokenizer, VOCAB, EOS, format)


def build(source, schema=None, tools=None, tool_choice="auto", parallel=True, tail=""):
    return source.compile(schema=schema, tools=tools, tool_choice=tool_choice, parallel=parallel, prompt_tail=tail)


def allowed(constraint):
    return np.unpackbits(constraint.mask().view(np.uint8), bitorder="little").nonzero()[0]


def walk(constraint, tokenizer, seed, eos=EOS):
    """Random tokens under the mask. It leans towards tokens that end things, so that walks are short."""
    random, tokens = np.random.default_rng(seed), []
    enders = [*tokenizer.added_tokens_decoder, *tokenizer.convert_tokens_to_ids(list('"]}'))]
    while len(tokens) < 2000:
        choices = allowed(constraint)
        assert choices.max() < len(tokenizer)
        ending = choices[np.isin(choices, enders)]
        token = int(random.choice(ending if len(ending) and random.random() < 0.2 else choices))
        constraint.advance(token)
        if token in eos:
            return tokens
        tokens.append(token)
    raise AssertionError("the walk did not end")


def replies(name, forced, begun="", count=8, **request):
    tokenizer, format = model(name)
    tail = (DIALECTS[name].turn if name else "") + begun
    constraint = build(grammars(name), tail=tail, **request)
    for seed in range(count):
        text = detokenise(tokenizer, format, walk(constraint.copy(), tokenizer, seed))
        yield parse(format.parser(tail, request.get("tools"), forced), text)


def check_calls(content, calls):
    assert calls and not content
    for name, arguments in calls:
        jsonschema.validate(arguments, {"moor": MOOR, "moor_status": {"const": {}}}[name])


def accepts(constraint, tokenizer, text):
    for token in tokenizer.encode(text):
        if token not in allowed(constraint):
            return False
        constraint.advance(token)
    return EOS[0] in allowed(constraint)


def closed_thought(name):
    """Some families' markers are plain text, which a random walk would never spell."""
    return DIALECTS[name].thought if name and name != "harmony" else ""


each_format = pytest.mark.parametrize("name", [*DIALECTS, None])


@each_format
def test_answers_match_the_schema(name):
    for _, content, calls in replies(name, False, closed_thought(name), schema=LOG):
        jsonschema.validate(json.loads(content), LOG)
        assert not calls


@each_format
def test_required_calls_are_read_back(name):
    counts, names = set(), set()
    for _, content, calls in replies(name, True, closed_thought(name), 12, tools=TOOLS, tool_choice="required"):
        check_calls(content, calls)
        counts.add(len(calls))
        names.update(called for called, _ in calls)
    assert names == {"moor", "moor_status"}
    assert (max(counts) > 1) == (name != "harmony")


@each_format
@pytest.mark.parametrize("choice, parallel", [(NAMED, True), ("required", False)])
def test_exactly_one_call(name, choice, parallel):
    request = dict(tools=TOOLS, tool_choice=choice, parallel=parallel, schema=LOG)
    for _, content, calls in replies(name, True, closed_thought(name), 4, **request):
        check_calls(content, calls)
        assert len(calls) == 1 and (choice == "required" or calls[0][0] == "moor")


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("forced", [False, True])
def test_a_schema_with_optional_tools_gives_either(name, forced):
    called = set()
    for _, content, calls in replies(name, forced, closed_thought(name), schema=LOG, tools=TOOLS):
        called.add(bool(calls))
        check_calls(content, calls) if calls else jsonschema.validate(json.loads(content), LOG)
    assert called == {False, True}


@pytest.mark.parametrize(
    "name, begun", [("qwen", ""), ("qwen-xml", "<think>\n"), ("glm", ""), ("harmony", ""), ("deepseek-v3", "<think>")]
)
def test_reasoning_comes_before_the_constraint(name, begun):
    answers = list(replies(name, False, begun, schema=LOG))
    calls = list(replies(name, True, begun, tools=TOOLS, tool_choice="required"))
    assert any(reply[0] for reply in answers) and any(reply[0] for reply in calls)
    for answer, call in zip(answers, calls):
        jsonschema.validate(json.loads(answer[1]), LOG)
        check_calls(*call[1:])


@pytest.mark.parametrize(
    "name, begun, text, expected",
    [
        ("granite", "", "<think>a < b</think>\n{}", True),  # the markers are plain text here
        ("granite", "<think>", "a</think>b</think>{}", False),
        ("qwen", "<think>", "{}", False),
        ("qwen", "<think></think>", "<think></think>{}", False),
        ("harmony", "<|channel|>final<|message|>", "{}", True),
        (None, "", '{\n  "a": [1, 2]\n}', True),
        (None, "", "{\n\n}", False),
        (None, "", '{"a":   1}', False),
        (None, "", "{} ", False),
        (None, "", "[]", False),
    ],
)
def test_what_json_object_accepts(name, begun, text, expected):
    constraint = build(grammars(name), {"type": "object"}, tail=DIALECTS[name].turn + begun if name else "")
    assert accepts(constraint, model(name)[0], text) == expected


@pytest.mark.parametrize("name", ["qwen", "granite", "mistral", "deepseek-v3", "deepseek-v3.1"])
def test_forced_calls_are_in_the_models_own_form(name):
    constraint = build(grammars(name), tools=TOOLS, tool_choice="required")
    assert accepts(constraint, model(name)[0], DIALECTS[name].thought + DIALECTS[name].calls)


def test_a_thought_cannot_spell_out_its_end():
    tokenizer, constraint = model("qwen")[0], build(grammars("qwen"), LOG, tail="<think>")
    for token in tokenizer.encode("</think"):
        constraint.advance(token)
    assert set(tokenizer.encode(">s")) & set(allowed(constraint)) == set(tokenizer.encode("s"))


def test_masks_repeat_and_copies_are_independent():
    tokenizer, constraint = model(None)[0], build(grammars(None), {"type": "integer"})
    first, twin = constraint.mask(), constraint.copy()
    assert (first.dtype, first.shape) == (np.int32, (10,))
    assert np.array_equal(first, constraint.mask()) and not set(EOS) & set(allowed(constraint))
    constraint.advance(*tokenizer.encode("4"))
    assert {*EOS, *tokenizer.encode("2")} <= set(allowed(constraint))
    assert np.array_equal(first, twin.mask())


def test_an_ordinary_token_that_ends_replies_waits_for_the_end():
    tokenizer, format = model(None)
    (stop,) = tokenizer.encode("x")
    constraint = build(Grammars(tokenizer, VOCAB, [*EOS, stop], format), {"type": "string"})
    for expected in (False, True):
        constraint.advance(*tokenizer.encode('"'))
        assert (stop in allowed(constraint)) == expected


def test_a_forbidden_token_fails_for_good():
    constraint = build(grammars(None), LOG)
    for step in (lambda: constraint.advance(EOS[0]), constraint.mask):
        with pytest.raises(RequestError) as caught:
            step()
        assert caught.value.param == "response_format"


@pytest.fixture
def clock(monkeypatch):
    """Every mask and every token takes `clock.cost` seconds of CPU time."""
    clock = SimpleNamespace(cost=0.0, spent=0.0, now=0.0)

    def thread_time():
        clock.spent += clock.cost
        return clock.spent

    monkeypatch.setattr(constraints, "time", SimpleNamespace(thread_time=thread_time, monotonic=lambda: clock.now))
    return clock


def test_one_slow_mask_passes_and_a_grammar_that_is_always_slow_fails(clock):
    constraint = build(grammars(None), {"type": "string"})
    for clock.cost in ([0.2] + [0.001] * 40) * 3:
        constraint.mask()
    clock.cost = 0.2
    constraint.mask()
    with pytest.raises(RequestError, match="too long for each token") as caught:
        constraint.mask()
    assert (caught.value.param, caught.value.status) == ("response_format", 400)


def test_the_choices_of_a_call_share_one_allowance_for_a_step(clock):
    first = build(grammars(None), {"type": "integer"})
    second, of_another_call = first.copy(), build(grammars(None), {"type": "integer"})
    clock.cost = 0.05
    first.mask()
    assert not second.ready() and of_another_call.ready()
    first.advance(*model(None)[0].encode("4"))
    assert second.ready()
    second.mask()
    assert not first.ready()
    clock.now += 1  # its step was lost, and no token came
    assert first.ready()


@pytest.mark.parametrize("tools, choice", [(None, "auto"), (TOOLS, "auto"), (TOOLS, "none")])
def test_nothing_to_enforce(tools, choice):
    assert build(grammars("qwen"), tools=tools, tool_choice=choice) is None


def required(**function):
    return dict(tools=[{"type": "function", "function": {"name": "f", **function}}], tool_choice="required")


@pytest.mark.parametrize(
    "request_, param",
    [
        (dict(schema={"type": "array", "contains": {"const": 1}}), "response_format"),
        (dict(schema={"not": {"type": "null"}, "x-guidance": {"lenient": True}}), "response_format"),
        (dict(schema={"oneOf": [{"type": "number"}, {"type": "integer"}]}), "response_format"),
        (dict(schema={"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (dict(schema={"$ref": "#/$defs/missing"}), "response_format"),
        (dict(schema={"const": float("nan")}), "response_format"),
        (required(parameters={"properties": {"a": {"type": "string", "pattern": "(?=a)"}}}), "tools"),
        (required(parameters={"type": "string"}), "tools"),
        (required(name='a"b'), "tools"),
        (dict(tools=[{"type": "web_search"}], tool_choice="required"), "tools"),
        (dict(tool_choice="required"), "tool_choice"),
        (dict(tools=TOOLS[1:], tool_choice=NAMED), "tool_choice"),
        (dict(tools=TOOLS, tool_choice="always"), "tool_choice"),
        (dict(tools=TOOLS, schema=LOG), "tool_choice"),  # no known format
    ],
)
def test_refusals_name_their_field(request_, param):
    with pytest.raises(RequestError) as caught:
        build(grammars(None), **request_)
    assert (caught.value.param, caught.value.status) == (param, 400)


def test_markers_that_are_added_but_not_special():
    tokenizer = byte_tokenizer(ordinary=DIALECTS["qwen"].special)
    source = Grammars(tokenizer, VOCAB, EOS, ReplyFormat.of(tokenizer, "qwen3"))
    constraint = build(source, tools=TOOLS, tool_choice="required", tail="<think>")
    assert accepts(constraint, tokenizer, "Hm.</think>\n\n" + DIALECTS["qwen"].calls)


def test_walks_with_the_real_granite_tokenizer():
    tokenizer, format = granite()
    eos, tail = [tokenizer.eos_token_id], DIALECTS["granite"].turn
    source = Grammars(tokenizer, len(tokenizer) + 5, eos, format)
    for seed in range(5):
        tokens = walk(build(source, LOG, tail=tail), tokenizer, seed, eos)
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), LOG)
        tokens = walk(build(source, tools=TOOLS, tool_choice="required", tail=tail), tokenizer, seed, eos)
        assert tokens[0] in format.markers
        check_calls(*parse(format.parser(tail, TOOLS, forced=True), detokenise(tokenizer, format, tokens))[1:])
