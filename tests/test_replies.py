import re
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.text.replies.formats import Delta, ReplyFormat
from router.text.replies.regions import LOOK_BEHIND, Segment, Splitter, template_of
from tests.dialects import CALLS, DIALECTS, FIRST, TOOLS, byte_tokenizer, detokenise, granite, model, parse

each_dialect = pytest.mark.parametrize("name", DIALECTS)
TURN = DIALECTS["qwen"].turn


def parser(name, begun="", tools=TOOLS, forced=False):
    prompt = "What do <think> and <tool_call>{ mean?" + DIALECTS[name].turn + begun
    return model(name)[1].parser(prompt, tools, forced)


@each_dialect
def test_reasoning_and_calls_survive_the_detokeniser(name):
    dialect, (tokenizer, format) = DIALECTS[name], model(name)
    assert (format.name, format.calls_tools) == (name, True)
    text = detokenise(tokenizer, format, tokenizer.encode(dialect.thought + dialect.calls + "<|stop|>"))
    assert parse(parser(name), [text]) == parse(parser(name), text) == ("Tide is low.", "", CALLS)


@each_dialect
def test_an_answer_follows_the_reasoning(name):
    text = DIALECTS[name].thought + DIALECTS[name].answer + "Wait  a <think> while.\n"
    assert parse(parser(name), text) == ("Tide is low.", "Wait  a <think> while.\n", [])


@each_dialect
def test_without_tools_a_call_is_text(name):
    dialect = DIALECTS[name]
    reasoning, content, calls = parse(parser(name, tools=None), dialect.thought + dialect.calls)
    assert (reasoning, content.removeprefix("<|start|>assistant"), calls) == ("Tide is low.", dialect.calls, [])


@each_dialect
def test_a_call_cut_off_before_its_last_argument_is_content(name):
    text = DIALECTS[name].calls
    for end in range(text.index("3") + 1):
        assert parse(parser(name), [text[:end]]) == ("", text[:end], [])


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen", '<tool_call>{"name": "moor", "arguments": {"berth": }}</tool_call>'),
        ("qwen", '<tool_call>{"name": 4, "arguments": {}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "moor", "arguments": [1]}</tool_call>'),
        ("qwen", '<tool_call>{"name": "moor", "berth": "a"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "moor", "arguments": {"nights": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "moor", "arguments": {"berth": "\\ud800"}}</tool_call>'),
        ("qwen-xml", "<tool_call><function=moor><parameter=berth></function></tool_call>"),
        ("glm", "<tool_call>moor<arg_key>berth</arg_key></tool_call>"),
        ("granite", "<|tool_call|>[]"),
        ("granite", f"<|tool_call|>[{FIRST}, 5]"),
        pytest.param("mistral", "[TOOL_CALLS]" + "[" * 5000, id="too deep"),
    ],
)
def test_a_malformed_call_is_content(name, text):
    assert parse(parser(name), [" So: ", text]) == ("", " So: " + text, [])


def test_a_malformed_call_spares_its_neighbours():
    bad = "<tool_call>{oops}</tool_call>"
    assert parse(parser("qwen"), f"One. {bad}{DIALECTS['qwen'].calls}\nTwo.") == ("", f"One. {bad}\nTwo.", CALLS)


@each_dialect
@given(data=st.data())
def test_the_cuts_do_not_matter(name, data):
    dialect = DIALECTS[name]
    whole = dialect.thought + dialect.calls + dialect.answer
    parts = [part for part in re.split(r"(<[^<>]*>|\n)", whole) if part]
    runs = st.builds(lambda at, n: "".join(parts[at : at + n]), st.integers(0, len(parts)), st.integers(1, 20))
    text = "".join(data.draw(st.lists(runs | st.sampled_from([" ", "\n", "<", "x", dialect.calls]), max_size=6)))
    start, *cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), min_size=1, max_size=8)))
    start, forced = data.draw(st.sampled_from([0, start])), data.draw(st.booleans())
    cuttings = [text[start:]], text[start:], [text[a:b] for a, b in pairwise([start, *cuts, len(text)])]
    results = [parse(parser(name, text[:start], forced=forced), pieces) for pieces in cuttings]
    assert results[0] == results[1] == results[2]


@each_dialect
def test_plain_content_streams_at_once(name):
    reply = parser(name, DIALECTS[name].answer)
    for piece in ["  Slack", " ", "water", "\n\n", "at 4 < 5", " \t"]:
        assert "".join(delta.content for delta in reply.feed(piece)) == piece
    assert reply.finish() == []


def test_a_blank_reply_is_kept():
    assert parse(parser("qwen"), " \n") == ("", " \n", [])


@pytest.mark.parametrize(
    "tail, text, expected",
    [
        (TURN + "<think>\n", "Hm.\n</think>\n\nGo.", ("Hm.", "Go.", [])),
        ("an unknown header: <think>", "Hm.</think>Go.", ("Hm.", "Go.", [])),
        ("an unknown header after <think> and <tool_call>{: ", "Go.", ("", "Go.", [])),
        (TURN + "<think>\n\n</think>\n\n", "Go.", ("", "Go.", [])),
        (TURN + "<think>The tide", " turns", (" turns", "", [])),
        (TURN + "<think>Hm.</think>Go", " on.", ("", " on.", [])),
        (TURN + "So 1 <", " 2", ("", " 2", [])),
        (TURN + f"<tool_call>{FIRST}</tool_call>", "Sent.", ("", "Sent.", [])),
        (TURN + "<tool_call>" + FIRST[:9], FIRST[9:] + "</tool_call>", ("", "", CALLS[:1])),
        (TURN + "<tool_call>" + FIRST[:9], "oops", ("", "oops", [])),
    ],
)
def test_the_prompt_sets_the_state_and_is_not_repeated(tail, text, expected):
    assert parse(model("qwen")[1].parser(tail, TOOLS), text) == expected


def test_forced_arguments_may_hold_markers():
    text = '<tool_call>\n{"name": "moor", "arguments": {"berth": "}</tool_call><think>"}}\n</tool_call>'
    assert parse(parser("qwen", forced=True), text) == ("", "", [("moor", {"berth": "}</tool_call><think>"})])
    assert parse(parser("qwen", forced=True), text[:-20]) == ("", text[:-20], [])


def test_granite_variants():
    assert parse(parser("granite"), f"<tool_call>[{FIRST}]") == ("", "", CALLS[:1])
    assert parse(parser("granite"), "<think>Hm.</think> <response>Go.</response>") == ("Hm.", "Go.", [])


@pytest.mark.parametrize(
    "tokens, chat_template, model_type, expected",
    [
        ([], "", "qwen3_moe", None),
        (["</think>"], "", "olmoe", "think"),
        (["<tool_call>"], "", "granitemoehybrid", "qwen"),
        (["<tool_call>"], "", "qwen3_5_moe", "qwen-xml"),
        (["<tool_call>"], "<tool_call>", "qwen3_5_moe", "qwen"),
        (["<tool_call>"], "<｜tool▁calls▁begin｜>```json", "qwen2", "deepseek-v3"),
        ([], {"default": "", "tool_use": "[TOOL_CALLS]"}, "mixtral", "mistral"),
    ],
)
def test_the_chat_template_outranks_the_vocabulary(tokens, chat_template, model_type, expected):
    format = ReplyFormat.of(byte_tokenizer((), chat_template, tokens), model_type)
    assert (format.name, format.calls_tools, format.markers) == (expected, expected not in (None, "think"), frozenset())


def test_an_unknown_format_leaves_text_alone():
    text = DIALECTS["qwen"].thought + DIALECTS["qwen"].calls
    assert parse(model(None)[1].parser(TURN, TOOLS), text) == ("", text, [])


def test_the_tokenizers_own_template_wins():
    tokenizer = byte_tokenizer(["<|muse|>", "<|do|>", "<|other|>"], "<tool_call>")
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {
        "start_anchor": "BOT:",
        "fields": {
            "thinking": {"open": "<|muse|>", "close": ";;"},
            "tool_calls": {
                "open_pattern": r"<\|do\|>(?P<name>\w+)\(",
                "close": ")",
                "content": "kv-lines",
                "transform": call,
            },
            "content": {"close": "<|stop|>"},
        },
    }
    format = ReplyFormat.of(tokenizer, "qwen3")
    assert format.markers == set(tokenizer.convert_tokens_to_ids(["<|muse|>", "<|do|>", "<|stop|>"]))
    reply = parse(format.parser("BOT:<|muse|>", TOOLS), "Hm.;;Go.<|do|>moor(nights: 2)<|stop|>")
    assert reply == ("Hm.", "Go.", [("moor", {"nights": 2})])


def test_a_response_template_of_a_known_format_keeps_its_slips_mended():
    tokenizer = byte_tokenizer(chat_template="<tool_call>")
    tokenizer.response_template = {
        "start_anchor": TURN,
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>"},
            "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
            "content": {"close": "<|im_end|>"},
        },
    }
    reply = ReplyFormat.of(tokenizer, "qwen3").parser(TURN, TOOLS)
    assert parse(reply, f"{FIRST}</tool_call>") == ("", "", CALLS[:1])


def test_a_template_that_transformers_refuses_gives_way_to_ours(caplog):
    tokenizer = byte_tokenizer(chat_template="<tool_call>")
    tokenizer.response_template = {"version": 99}
    assert ReplyFormat.of(tokenizer, "qwen3").name == "qwen"
    assert "response_template" in caplog.text


def test_a_harmony_preamble_is_content():
    text = "<|channel|>commentary<|message|>Mooring.<|end|><|start|>assistant" + DIALECTS["harmony"].calls
    assert parse(parser("harmony"), text) == ("", "Mooring.", CALLS)


def test_the_real_granite_tokenizer():
    tokenizer, format = granite()
    assert (format.name, format.markers) == ("granite", {tokenizer.convert_tokens_to_ids("<|tool_call|>")})
    messages = [{"role": "user", "content": "Moor us."}]
    prompt = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    text = detokenise(tokenizer, format, tokenizer.encode(DIALECTS["granite"].calls + tokenizer.eos_token))
    assert parse(format.parser(prompt, TOOLS), text) == ("", "", CALLS)


def test_the_private_hooks_of_transformers_still_report_every_character():
    pieces = Splitter(template_of({"a": {"open": "(", "close": ")", "content": "json"}})).split("x(y)(z", last=True)
    closed = [Segment("open", "a", "("), Segment("text", "a", "y"), Segment("close", "a", ")")]
    cut_off = [Segment("open", "a", "("), Segment("text", "a", "z"), Segment("close", "a", "")]
    assert pieces == [Segment("text", None, "x"), *closed, *cut_off]


def test_a_long_reply_leaves_nothing_behind_to_copy():
    splitter = Splitter(template_of({"final": {"open": "<|channel|>final<|message|>", "close": "<|end|>"}}))
    for piece in ["<|channel|>final<|message|>"] + ["ebb "] * 2000:
        splitter.split(piece)
    assert sum(len(value) for value in vars(splitter).values() if isinstance(value, str)) < 2 * LOOK_BEHIND


def test_text_that_only_starts_like_a_marker_is_released():
    reply = parser("qwen")
    assert reply.feed("a <tool") == [Delta("a ")]
    assert reply.feed("box") == [Delta("<toolbox")]


def test_importing_loads_neither_torch_nor_ray():
    code = "import sys, router.text.replies.grammar; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_call_ids_are_what_the_templates_expect():
    assert model("kimi-k2")[1].call_id("moor", 3) == "functions.moor:3"
    ids = {model("mistral")[1].call_id("moor", 0) for _ in range(20)}
    assert len(ids) == 20
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids)
