"""Turns that the published chat templates write, from ../shared/data/published beside the repository."""

import ast
import json
import re
from pathlib import Path

import pytest

from router.text.replies.formats import ReplyFormat
from tests.conversations import prompt_of, vocabulary_for
from tests.dialects import byte_tokenizer, parse
from tests.turns import ASK, FORCED_TURNS, RICH, TOOLS, TURNS, containers_as_json, model_of, write

TEMPLATES = Path(__file__).parents[2] / "shared/data/published/templates"
pytestmark = pytest.mark.skipif(not TEMPLATES.is_dir(), reason=f"{TEMPLATES} is missing")
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
each_vocabulary = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])

HY3 = "tencent-Hy3-abridged"  # writes no answers
WRITE_NO_CALLS = ("ibm-granite-granite-3.3-2B-Instruct", "trl-lfm2")
READ = [name for name in NAMES if name not in (HY3, "trl-lfm2")]  # only its vocabulary shows LFM2's first format
FORCED = [name for name in READ if name not in WRITE_NO_CALLS]


def _harmony(reply):
    header = r" (to=[^<]+)<\|channel\|>commentary json"
    return re.sub(header, r"<|channel|>commentary \1 <|constrain|>json", reply)


def _python_as_json(reply):
    return re.sub(r"(?m)^[\[{].*", lambda line: json.dumps(ast.literal_eval(line.group())), reply)


def _keywords_as_json(reply):
    for key in ("crew", "extras"):
        reply = reply.replace(f"{key}={RICH[1][key]}", f"{key}={json.dumps(RICH[1][key])}")
    return reply


# These show a past call in one way, and a grammar forces another that the model knows too.
RESPELL = {
    "openai-gpt-oss-120b": _harmony,
    "trl-gptoss": _harmony,
    "google-gemma-4-31B-it": lambda reply: reply.replace(":None", ":null"),
    "LFM2.5-8B-A1B": _keywords_as_json,
    "MiniMax-M3": containers_as_json,
    "minja-Qwen3-Coder-30B": _python_as_json,
    "meta-llama-Llama-3.1-8B-Instruct": lambda reply: "<|python_tag|>" + reply,
    "mistralai-Mistral-Nemo-Instruct-2407": lambda reply: re.sub(r', "id": "\w+"', "", reply),
}


def source_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@pytest.mark.parametrize("name", READ)
@each_vocabulary
def test_a_turn_is_read_back(name, has_tokens):
    model = model_of(source_of(name), has_tokens)
    assert model.format.calls_tools
    assert write(model.source, "answer").turn == TURNS["answer"]
    for case, turn in TURNS.items():
        assert bool(write(model.source, case).turn.calls) == (bool(turn.calls) and name not in WRITE_NO_CALLS)
        model.check_reading(case)


@pytest.mark.parametrize("name", FORCED)
@each_vocabulary
def test_a_grammar_admits_the_templates_calls(name, has_tokens):
    for case in FORCED_TURNS:
        model_of(source_of(name), has_tokens).check_forcing(case, RESPELL.get(name, str))


@pytest.mark.parametrize("name", NAMES)
def test_the_routers_prompt_leaves_the_parser_in_the_right_state(name):
    vocabulary = vocabulary_for(source_of(name))
    prompt = prompt_of(vocabulary, [ASK | {"content": "What is <think>"}], tools=TOOLS)
    format = ReplyFormat.of(vocabulary.tokenizer, "")
    if opened := re.search(r"<(think[:\w]*)>\s*\Z", prompt):
        assert parse(format.parser(prompt, TOOLS), f"Hm.</{opened[1]}>Go.") == ("Hm.", "Go.", [])
    else:
        assert parse(format.parser(prompt, TOOLS), "Go.") == ("", "Go.", [])


@pytest.mark.parametrize("name", ["trl-deepseekv3", "DeepSeek-V3.1-published"])
def test_the_example_that_the_router_shows_deepseek_is_read(name):
    vocabulary = vocabulary_for(source_of(name))
    prompt = prompt_of(vocabulary, [ASK], tools=TOOLS)
    example = re.search("<｜tool▁calls▁begin｜>.*<｜tool▁calls▁end｜>", prompt, re.DOTALL).group()
    reply = example.replace("tool_call_name", "read-tide").replace("tool_call_arguments", "{}")
    parser = ReplyFormat.of(vocabulary.tokenizer, "deepseek_v3").parser(prompt, TOOLS)
    assert parse(parser, reply.replace("{additional_tool_calls}", "")) == ("", "", [("read-tide", {})])


def test_hy3s_tags_get_the_templates_suffix():
    format = ReplyFormat.of(byte_tokenizer(chat_template=source_of(HY3)), "hy_v3")
    assert (format.name, format.spelling.begin) == ("hy3", "<tool_calls:opensource>\n")
