"""What some checkpoints leave to their own code or files: templates, tool declarations, tokenizers and end tokens."""

import json

import pytest
from transformers import AutoConfig, AutoTokenizer
from transformers.cli.serving.utils import get_response_template

from lapstrake.model import deepseek_templates
from lapstrake.model.info import read_model
from lapstrake.model.tokenizer import load_tokenizer
from lapstrake.settings import Settings
from router.text.replies.formats import ReplyFormat
from shards.checkpoint.source import Source
from tests import templates
from tests.cases import sample
from tests.conversations import ASK, CASES, DEPTH, STAY, check_case, prompt_of, tool, vocabulary_for
from tests.dialects import byte_tokenizer
from tests.reply_templates import TEMPLATES
from tests.turns import FORCED_TURNS, TURNS, model_of

DEEPSEEK = {"deepseek-v3.2": deepseek_templates.V32, "deepseek-v4": deepseek_templates.V4}


def checkpoint(folder, config, special=(), template=None):
    byte_tokenizer(special, template).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    config = AutoConfig.from_pretrained(folder).get_text_config()
    return load_tokenizer(Source(str(folder)), config, trust_remote_code=False, chat_template=None)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", sample(DEEPSEEK, ["deepseek-v4"]))
def test_deepseeks_templates_lose_nothing(name):
    vocabulary = vocabulary_for(DEEPSEEK[name])
    for case in CASES.values():
        check_case(vocabulary, case)
    backwards = prompt_of(vocabulary, **CASES["two calls, answered backwards"])
    assert backwards.index("said14") < backwards.index("said13")  # only its place tells which call a result answers


@pytest.mark.parametrize("name", DEEPSEEK)
def test_deepseeks_turns_are_read_back_and_can_be_forced(name):
    model = model_of("{%- set thinking = true %}" + DEEPSEEK[name], True)
    assert model.format.name == name
    for case in TURNS:
        model.check_reading(case)
    for case in FORCED_TURNS:
        model.check_forcing(case, lambda reply: reply.replace('">\n\n</', '">\n</'))


@pytest.mark.parametrize(
    "model_type, encoder, effort, start, end",
    [
        ("deepseek_v32", None, None, "<｜User｜>", "</think>"),
        ("deepseek_v32", None, "high", "<｜User｜>", "<think>"),
        ("deepseek_v4", None, None, "<｜User｜>", "<think>"),
        ("deepseek_v4", None, "none", "<｜User｜>", "</think>"),
        ("deepseek_v4", "Beyond maximum", "max", "Reasoning Effort: Beyond", "<think>"),
        ("deepseek_v4", "raise SystemExit", "max", "Reasoning Effort: Absolute", "<think>"),
    ],
)
def test_a_deepseek_checkpoint_without_a_template_gets_one(tmp_path, model_type, encoder, effort, start, end):
    checkpoint(tmp_path, {"model_type": model_type}, ["<｜Assistant｜>"])
    if encoder:
        (tmp_path / "encoding").mkdir()
        (tmp_path / deepseek_templates.V4_ENCODER).write_text(encoder)
    prompt = prompt_of(vocabulary_for(load(tmp_path).chat_template), [ASK], reasoning_effort=effort)
    assert prompt.startswith("<｜begin▁of▁sentence｜>" + start)
    assert prompt.endswith("<｜Assistant｜>" + end)


def test_kimi_k25_is_told_of_tools_in_typescript():
    vocabulary = vocabulary_for("{{ tools_ts_str or tools | tojson }}{{ messages[0].content }}")
    plan = tool("plan", description="Plans.", parameters=STAY | {"required": ["think"]})
    # As Moonshot's own encoder writes them.
    assert prompt_of(vocabulary, [ASK], tools=[plan, tool("sound", parameters=DEPTH)]).startswith(
        "# Tools\n\n## functions\nnamespace functions {\n"
        "interface Berth {\n  // A port.\n  port: string\n}\n"
        "// Plans.\ntype plan = (_: {\n  think: string | null,\n  berth?: Berth,\n  items?: Array<any>,\n"
        "  // How many.\n  nights?: number | null\n}) => any;\n"
        "type sound = (_: {\n  // Default: 5\n  metres?: 5 | 10\n}) => any;\n}\n"
    )
    untyped = tool("plan", parameters={"properties": {"a": {"title": "A"}}})
    assert prompt_of(vocabulary, [ASK], tools=[untyped]).startswith('[{"function": {"name": "plan"')


def test_lfm2s_past_calls_are_written_as_it_writes_them():
    vocabulary = vocabulary_for(templates.CALL_BLIND, ["<|tool_call_start|>"])
    prompt = prompt_of(vocabulary, **CASES["two calls"])
    assert '<|tool_call_start|>[high_tide(port="said11"), moor(port="said12")]<|tool_call_end|>' in prompt


@pytest.mark.parametrize("model_type", ["qwen4_exp", "qwen4_moe", "qwen3_vl_moe", "glm4v_moe", "minimax_m3_vl"])
def test_a_wrappers_tokenizer_is_the_one_that_transformers_loads(tmp_path, model_type):
    checkpoint(tmp_path, {"model_type": model_type})
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert (
        load(tmp_path).backend_tokenizer.to_str() == AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str()
    )


def test_qwen4s_plain_tokenizer_needs_no_remote_code(tmp_path):
    checkpoint(tmp_path, {"model_type": "qwen4_moe"})
    code = {"AutoTokenizer": ["encoding_qwen4.Qwen4Tokenizer", None]}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen4Tokenizer", auto_map=code)
    byte_tokenizer(["<|plain|>"], templates.LENIENT).save_pretrained(tmp_path / "tokenizer-compat")
    tokenizer = load(tmp_path)
    assert (tokenizer.chat_template, "<|plain|>" in tokenizer.get_added_vocab()) == (templates.LENIENT, True)


def test_without_a_generation_config_every_end_of_a_turn_stops(tmp_path):
    config = {"model_type": "qwen3_5_moe", "eos_token_id": [7], "text_config": {"eos_token_id": 8}}
    checkpoint(tmp_path, config, ["<turn|>", "<|tool_response>", "<|im_end|>"], TEMPLATES["gemma-4"])
    model, tokenizer = read_model(Settings(model=str(tmp_path)))
    assert model.eos_ids == {7, 8, *tokenizer.convert_tokens_to_ids(["<|stop|>", "<turn|>", "<|tool_response>"])}


def test_gemma_4s_response_template_gives_way_to_its_format():
    tokenizer = byte_tokenizer(chat_template=TEMPLATES["gemma-4"])
    tokenizer.response_template = get_response_template(tokenizer, AutoConfig.for_model("gemma4"))
    assert tokenizer.response_template
    assert ReplyFormat.of(tokenizer, "gemma4").name == "gemma-4"
