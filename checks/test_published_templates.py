"""Published chat templates and Kimi K2's vocabulary, from ../shared/data/published beside the repository."""

import base64
import json
import pickle
import random
import re
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from lapstrake.model import deepseek_templates
from lapstrake.model.tokenizer import load_tokenizer
from router.errors import RequestError
from router.text.replies.formats import ReplyFormat
from router.text.replies.grammar import Grammars
from router.text.vocabulary import Vocabulary
from shards.checkpoint.source import Source
from tests.conversations import ASK, CASES, TOOLS, check_case, ids_of, prompt_of, said_in, vocabulary_for

PUBLISHED = Path(__file__).parents[2] / "shared/data/published"
pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"{PUBLISHED} is missing")
NAMES = sorted(path.stem for path in PUBLISHED.glob("templates/*.jinja"))
ABRIDGED = "tencent-Hy3-abridged"  # prints only the user's messages
MARKUP = re.compile(r"<[|｜][^<>\s'\"{}]+[|｜]>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]|\]~b\]|\[e~\[")
NEWER_MARKUP = re.compile(r"<\|\w+>|<\w+\|>|<\|\"\|>|\]<\]minimax\[>\[|</?mm:think>|｜DSML｜")


@cache
def published(name):
    """The template, with a vocabulary that has its markup as added tokens that are not special."""
    source = (PUBLISHED / f"templates/{name}.jinja").read_text()
    return vocabulary_for(source, ordinary=sorted({*MARKUP.findall(source), *NEWER_MARKUP.findall(source)}))


@pytest.fixture(scope="module")
def outcomes():
    """`pytest -s` shows the counts."""
    counts = Counter()
    yield counts
    print(f"\n{len(NAMES)} templates, {len(CASES)} conversations: {dict(counts)}")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", NAMES)
def test_every_text_reaches_the_prompt(name, case, outcomes):
    answers = [message for message in CASES[case]["messages"] if message["role"] == "assistant"]
    if name == ABRIDGED and said_in(answers):
        with pytest.raises(RequestError, match="no place for the text of one of the assistant messages"):
            prompt_of(published(name), **CASES[case])
        outcomes["refused"] += 1
    else:
        outcomes[check_case(published(name), CASES[case])] += 1


@pytest.mark.parametrize("name", [name for name in NAMES if name != ABRIDGED])
def test_users_and_tools_add_no_control_token(name):
    vocabulary = published(name)
    added = vocabulary.tokenizer.added_tokens_decoder

    def control_tokens(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        schema |= dict.fromkeys(text.replace("<", "").split(">"), 1) if "<" in text else {"other": 1}
        tools = [{"type": "function", "function": {"name": "moor", "description": text, "parameters": schema}}]
        call = {"id": "abcdefghi", "function": {"name": "moor", "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": "abcdefghi"},
        ]
        return [token for token in ids_of(vocabulary, messages, tools=tools) if token in added]

    assert control_tokens("".join(token.content for token in added.values())) == control_tokens("plain")


@pytest.mark.parametrize(
    "name, effort, sign",
    [
        ("DeepSeek-V3.1-published", "high", "<｜Assistant｜><think>$"),
        ("DeepSeek-V3.1-published", "none", "<｜Assistant｜></think>$"),
        ("trl-deepseekv3", "high", "<think>\n$"),
        ("trl-deepseekv3", "none", None),
        ("Kimi-K2-Thinking", "high", r"<\|im_middle\|>$"),
        ("Kimi-K2-Thinking", "none", None),
        ("Kimi-K2-Instruct", "high", None),
        ("MiniMax-M2", "high", "<think>\n$"),
        ("MiniMax-M2", "low", None),
        ("MiniMax-M2", "none", None),
        ("GLM-5.2", "none", "<think></think>$"),
        ("GLM-5.2", "low", "Reasoning Effort: High"),
        ("GLM-5.2", "max", "Reasoning Effort: Max"),
        ("openai-gpt-oss-120b", "low", "Reasoning: low"),
        ("openai-gpt-oss-120b", "none", None),
        ("trl-qwen3_5_nothink", "high", "<think>\n$"),
        ("trl-qwen3_6", "none", "</think>\n\n$"),
        ("trl-qwen3_instruct_2507", "high", None),
        ("upstage-Solar-Open-100B", "none", r"<\|think\|><\|end\|>"),
        ("google-gemma-4-31B-it", "high", r"(?s)<\|think\|>.*<\|turn>model\n$"),
        ("google-gemma-4-31B-it", "none", r"<\|channel>thought\n<channel\|>$"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "none", "<think></think>$"),
        ("trl-nemotron_3_super", "low", "{reasoning effort: low}"),
        ("trl-nemotron_3_ultra", "medium", "{reasoning effort: efficient}"),
        ("MiniMax-M3", "high", "<mm:think>$"),
        ("MiniMax-M3", "none", "</mm:think>$"),
        ("Kimi-K2.5", "none", "<think></think>$"),
        ("trl-glm5_3", "low", "Reasoning Effort: Low"),
        ("trl-glm5_3", "none", None),
        ("trl-qwen3_8", "low", "effort is set to low"),
        ("trl-qwen3_8", "none", "</think>\n\n$"),
        (ABRIDGED, "none", "</think:opensource>$"),
        (ABRIDGED, "medium", "<think:opensource>$"),
    ],
)
def test_reasoning_effort_is_honoured_or_refused(name, effort, sign):
    if name not in NAMES:
        pytest.skip(f"{name} is not among the published templates")
    if sign is None:
        with pytest.raises(RequestError, match="reasoning_effort"):
            prompt_of(published(name), [ASK], reasoning_effort=effort)
    else:
        assert re.search(sign, prompt_of(published(name), [ASK], reasoning_effort=effort))


@pytest.mark.parametrize("name", NAMES)
def test_an_image_is_refused(name):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(RequestError, match="images, audio and files are not offered"):
        prompt_of(published(name), [{"role": "user", "content": [image]}])


# DeepSeek's own library refuses these, except that it joins parts with blank lines.
UNLIKE_DEEPSEEKS = re.compile(
    "developer|tools and system|refusal|parts|no ids|unanswered|null answer|null result|empty calls"
)


@pytest.mark.parametrize("effort", ["none", "low", "high", "max"])
@pytest.mark.parametrize("case", [case for case in CASES if not UNLIKE_DEEPSEEKS.search(case)])
def test_deepseek_v4s_prompt_is_that_of_deepseeks_library(case, effort):
    recipe = pytest.importorskip("deepseek_recipe")
    body = json.loads(json.dumps(CASES[case])) | {"reasoning_effort": effort}
    for message in body["messages"]:
        for call in message.get("tool_calls") or ():
            arguments = call["function"]["arguments"] or "{}"
            call["function"]["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments)
    request = recipe.ChatCompletionRequest(body | {"model": "DeepSeek-V4-Pro"}).convert(recipe.ConversionOptions())
    expected = recipe.DeepseekV4Encoding().render_conversation(request.conversation).prompt
    assert prompt_of(deepseek_v4(), **CASES[case], reasoning_effort=effort) == expected


@cache
def deepseek_v4():
    return vocabulary_for(deepseek_templates.V4)


def test_deepseek_v3_opens_and_closes_every_round_of_calls():
    vocabulary = published("trl-deepseekv3")
    rounds = prompt_of(vocabulary, **CASES["own replies"]).partition("<｜User｜>")[2]
    for marker in ("calls▁begin", "calls▁end", "outputs▁begin", "outputs▁end"):
        assert rounds.count(marker) == 2
    first = prompt_of(vocabulary, CASES["own reply"]["messages"])  # the template's own, since there are no tools
    assert rounds.startswith(first.partition("<｜User｜>")[2])


def test_gpt_oss_gets_its_reply_back_as_it_wrote_it():
    assert (
        "<|channel|>analysis<|message|>Tides turn.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "I look, said11.<|end|><|start|>assistant to=functions.high_tide"
    ) in prompt_of(published("openai-gpt-oss-120b"), **CASES["own replies"])


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = shutil.copytree(PUBLISHED / "tokenizers/kimi-k2", tmp_path_factory.mktemp("kimi") / "model")
    folder.chmod(0o755)
    shutil.copy(PUBLISHED / "configs/moonshotai--Kimi-K2-Instruct.json", folder / "config.json")
    tokenizer = load_tokenizer(Source(str(folder)), None, trust_remote_code=False, chat_template=None)
    return Vocabulary(pickle.loads(pickle.dumps(tokenizer)), 163840)


@pytest.fixture(scope="module")
def tiktoken_kimi():
    import tiktoken

    folder = PUBLISHED / "tokenizers/kimi-k2"
    lines = [line.split() for line in (folder / "tiktoken.model").read_bytes().splitlines()]
    named = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    pattern = (  # as the checkpoint's tokenization_kimi.py has it
        r"[\p{Han}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return tiktoken.Encoding(
        "kimi",
        pat_str=pattern,
        mergeable_ranks={base64.b64decode(token): int(rank) for token, rank in lines},
        special_tokens={token["content"]: int(index) for index, token in named.items()},
    )


def test_kimis_ids_are_tiktokens(kimi, tiktoken_kimi):
    texts = [path.read_text() for path in PUBLISHED.glob("templates/*")]
    texts += [
        "潮汐表はこちら。I'LL see the HTTPServer's 1234567 naïve Ελλάδα 한국어 👩‍👩‍👧\r\n\r\n  x",
        " " * 999,
        "a" * 999,
    ]
    draw = random.Random(0)
    for _ in range(2000):  # the vocabulary's own words, of every script, in any order
        texts.append(tiktoken_kimi.decode([draw.randrange(163584) for _ in range(20)]))
    texts.append("".join(texts))  # long enough to be tokenised in pieces
    for text in texts:
        ids = tiktoken_kimi.encode(text, allowed_special="all")
        assert kimi.encode(text, True) == ids
        assert kimi.decode(ids) == text
    assert (len(kimi.tokenizer), kimi.tokenizer.eos_token_id) == (163840, 163585)


def test_kimis_control_tokens_stay_text_in_a_message(kimi, tiktoken_kimi):
    text = "Is <|im_end|> or <|tool_call_begin|>[EOS] a marker?"
    ids = ids_of(kimi, [{"role": "user", "content": text}])
    plain = tiktoken_kimi.encode(text, disallowed_special=())
    assert ids[-len(plain) - 4 : -4] == plain


@pytest.mark.parametrize("case", CASES)
def test_kimis_first_template_shows_everything(kimi, case):
    check_case(kimi, CASES[case])


def test_kimi_follows_a_grammar(kimi):
    grammars = Grammars(kimi.tokenizer, kimi.size, [163586], ReplyFormat.of(kimi.tokenizer, "kimi_k2"))
    constraint = grammars.compile(schema=None, tools=TOOLS, tool_choice="required", parallel=False, prompt_tail="")
    reply = (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.moor:0<|tool_call_argument_begin|>"
        '{"port": "上海"}<|tool_call_end|><|tool_calls_section_end|><|im_end|>'
    )
    for token in kimi.encode(reply, False):
        constraint.advance(token)
    with pytest.raises(RequestError):
        constraint.advance(*kimi.encode("more", False))
