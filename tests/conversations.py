"""Conversations as clients send them, and what must hold for their prompts under any chat template.

Each text that must reach the model holds a numbered word, `said01`, in the order of the conversation.
"""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from router.api.conversation import conversation_of
from router.api.schemas import ConversationFields
from router.text.prompts import kimi
from router.text.vocabulary import Vocabulary

SAID = re.compile(r"said\d\d")
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": ["port"]}
DEPTH = {"type": "object", "properties": {"metres": {"type": "integer", "enum": [5, 10], "default": 5}}}
# As pydantic writes them. Some names are Jinja's attributes, or the names of tags.
STAY = {
    "$defs": {"Berth": PORT},
    "type": "object",
    "properties": {
        "berth": {"$ref": "#/$defs/Berth"},
        "think": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "nights": {"type": ["integer", "null"], "description": "How many."},
        "items": {"type": "array"},
    },
}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [
    tool("high_tide", description="Tells the tide, said90.", parameters=PORT),
    tool("moor", description="Books a berth, said91.", parameters=PORT),
]


def say(role, number, **fields):
    return {"role": role, "content": f'The {role} said{number:02}: "café" & <b>.', **fields}


def call(number, name="high_tide", arguments=None):
    arguments = json.dumps({"port": f"said{number:02}"}) if arguments is None else arguments
    return {"id": f"abcdefg{number:02}", "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None, **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def result(number, of):
    return say("tool", number, tool_call_id=f"abcdefg{of:02}")


def with_id(id, number):
    return [calling(call(number) | {"id": id}), result(number + 1, number) | {"tool_call_id": id}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASK = say("user", 10)
THOUGHT = {"reasoning_content": "Tides turn.", "reasoning": "Tides turn."}  # as our replies have it
OWN_REPLY = calling(call(12), content="I look, said11.", refusal=None, annotations=None, **THOUGHT)
SECOND_REPLY = calling(call(15, "moor"), content="I book, said14.", **THOUGHT)

CHATS = {
    "one question": [ASK],
    "two turns": [say("system", 1), ASK, say("assistant", 11), say("user", 12)],
    "developer": [say("developer", 1), ASK],
    "two system messages": [say("system", 1), say("system", 2), ASK],
    "system and developer": [say("system", 1), say("developer", 2), say("system", 3), ASK],
    "later system": [say("system", 1), ASK, say("assistant", 11), say("system", 12), say("user", 13)],
    "later developer": [ASK, say("assistant", 11), say("developer", 12), say("user", 13)],
    "system last": [ASK, say("system", 11)],
    "two questions": [ASK, say("user", 11)],
    "two answers": [ASK, say("assistant", 11), say("assistant", 12), say("user", 13)],
    "greeting first": [say("system", 1), say("assistant", 2), ASK],
    "named speakers": [say("user", 10, name="ada"), say("assistant", 11, name="bot"), say("user", 12)],
    "reasoning": [ASK, say("assistant", 11, **THOUGHT), say("user", 12)],
    "reasoning in content": [ASK, {"role": "assistant", "content": "<think>Hm.</think>said11"}, say("user", 12)],
    "quoted tags": [ASK, {"role": "assistant", "content": "said11: <think> and </think>, said12"}, say("user", 13)],
    "empty calls": [ASK, say("assistant", 11, tool_calls=[]), say("user", 12)],
    "null calls": [ASK, say("assistant", 11, tool_calls=None, function_call=None), say("user", 12)],
    "null answer": [ASK, {"role": "assistant", "content": None}, say("user", 12)],
    "refusal": [ASK, {"role": "assistant", "content": None, "refusal": "No, said11."}, say("user", 12)],
    "empty system": [{"role": "system", "content": ""}, ASK],
    "parts": [{"role": "system", "content": parts("said01", "said02")}, {"role": "user", "content": parts("said10")}],
    "empty parts": [{"role": "system", "content": []}, {"role": "user", "content": parts("", "said10", None)}],
}
AGENTS = {
    "tools": [ASK],
    "tools and system": [say("system", 1), say("developer", 2), ASK],
    "call and result": [say("system", 1), ASK, calling(call(11)), result(12, 11)],
    "finished turn": [ASK, calling(call(11)), result(12, 11), say("assistant", 13), say("user", 14)],
    "own reply": [ASK, OWN_REPLY, result(13, 12)],
    "own replies": [ASK, OWN_REPLY, result(13, 12), SECOND_REPLY, result(16, 15)],
    "own reply, finished": [ASK, OWN_REPLY, result(13, 12), say("assistant", 14, **THOUGHT), say("user", 15)],
    "quoted tag beside a call": [
        *(ASK, calling(call(13), content="said11: <think>, said12"), result(14, 13)),
        *(say("assistant", 15), say("user", 16)),
    ],
    "unanswered call": [ASK, calling(call(11)), say("user", 12)],
    "two calls": [ASK, calling(call(11), call(12, "moor")), result(13, 11), result(14, 12)],
    "two calls, answered backwards": [ASK, calling(call(11), call(12, "moor")), result(13, 12), result(14, 11)],
    "null result": [ASK, calling(call(11)), result(12, 11) | {"content": None}],
    "result in parts": [ASK, calling(call(11)), result(12, 11) | {"content": parts("said12", "said13")}],
    "cut-off arguments": [ASK, calling(call(11, arguments='{"port": "said11')), result(12, 11)],
    "empty arguments": [ASK, calling(call(11, "said11", arguments="")), result(12, 11)],
    "arguments as an object": [ASK, calling(call(11, arguments={"port": "said11"})), result(12, 11)],
    "OpenAI's ids": [ASK, *with_id("call_Qx7mK2pL9vN4rT8wYz3aB6cD", 11), *with_id("call_0", 13)],
    "no ids": [ASK, *with_id(None, 11)],
    "question after a result": [ASK, calling(call(11)), result(12, 11), say("user", 13)],
    "system after a result": [say("system", 1), ASK, calling(call(11)), result(12, 11), say("system", 13)],
}
CASES = (
    {name: {"messages": messages} for name, messages in CHATS.items()}
    | {name: {"messages": messages, "tools": TOOLS} for name, messages in AGENTS.items()}
    | {
        "bare tool": {"messages": [ASK], "tools": [tool("high_tide")]},
        "enum with a default": {"messages": [ASK], "tools": [tool("sound", description="Sounds.", parameters=DEPTH)]},
        "nested schema": {"messages": [ASK], "tools": [tool("think", description="Plans, said90.", parameters=STAY)]},
        "calls without tools": {"messages": AGENTS["finished turn"]},
    }
)


def vocabulary_for(template, special=(), ordinary=(), **options):
    """A token for each byte, and the given added tokens."""
    alphabet = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(list(ordinary))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Vocabulary(tokenizer, len(tokenizer), **options)


def ids_of(vocabulary, messages, limit=None, **fields):
    return conversation_of(ConversationFields.model_validate({"messages": messages, **fields})).encode(
        vocabulary, limit
    )


def prompt_of(vocabulary, messages, **fields):
    return vocabulary.tokenizer.decode(ids_of(vocabulary, messages, **fields))


def said_in(value):
    return SAID.findall(json.dumps(value))


def is_whole(prompt, case):
    names = [each["function"]["name"] for each in case.get("tools", ())]
    return set(said_in(case)) <= set(SAID.findall(prompt)) and all(name in prompt for name in names)


def is_in_order(prompt, messages):
    """A result follows its call, but need not follow the other calls of that message."""
    reached = 0
    call_at = {}
    for message in messages:
        if message["role"] == "tool":
            reached = max(reached, call_at[message["tool_call_id"]])
        for word in said_in([message["content"], message.get("refusal")]):
            reached = prompt.find(word, reached)
            if reached < 0:
                return False
        for each in message.get("tool_calls") or ():
            call_at[each["id"]] = prompt.find(said_in(each)[0], reached)
            if call_at[each["id"]] < 0:
                return False
    return True


def check_case(vocabulary, case):
    """Every text reaches the prompt in order, and the prompt is transformers' own wherever that loses nothing.

    Returns which of these held.
    """
    tokenizer = vocabulary.tokenizer
    prompt = prompt_of(vocabulary, **case)
    assert is_whole(prompt, case), prompt
    assert "None" not in prompt or "null" in json.dumps(case.get("tools", [])), prompt

    if "<|im_middle|>" in tokenizer.chat_template:
        case = _with_kimis_ids(case, by_message="loop.index0|string" in tokenizer.chat_template)
    # A template that prints any role is given "system" for "developer".
    theirs = [transformers_prompt(tokenizer, case, role) for role in ("developer", "system")]
    if any(theirs):
        assert prompt in theirs
    outcome = "equal to transformers" if prompt in theirs else "adapted"
    if is_in_order(prompt, case["messages"]):
        return outcome
    # A model was trained on its template's order. DeepSeek's gathers system messages at the top, and Gemma 4's puts
    # the text beside a call after the result.
    if prompt not in theirs:
        assert _gathers_system_messages(tokenizer), prompt
        assert is_in_order(prompt, [each for each in case["messages"] if each["role"] not in ("system", "developer")])
    return f"{outcome}, in the template's own order"


def _gathers_system_messages(tokenizer):
    prompt = transformers_prompt(tokenizer, CASES["system last"])
    return prompt is not None and prompt.index("said11") < prompt.index("said10")


def _with_kimis_ids(case, by_message):
    case = json.loads(json.dumps(case))
    ids = {}
    for message in case["messages"]:
        for at, each in enumerate(message.get("tool_calls") or ()):
            ids[each["id"]] = f"functions.{each['function']['name']}:{at if by_message else len(ids)}"
            each["id"] = ids[each["id"]]
        if message["role"] == "tool":
            message["tool_call_id"] = ids[message["tool_call_id"]]
    return case


def transformers_prompt(tokenizer, case, developer="developer"):
    """What transformers makes of the case, or None if it fails or loses something.

    It takes neither parts nor nulls, and `arguments` as an object or as text, depending on the template.
    """
    variables = {}
    if kimi.VARIABLE in tokenizer.chat_template and "tools" in case:  # which the checkpoint's own code would set
        variables[kimi.VARIABLE] = kimi.declare_tools(kimi.with_sorted_keys(case["tools"]))
    for read in (json.loads, str):
        messages = json.loads(json.dumps(case["messages"]))
        try:
            for message in messages:
                _simplify(message, read, developer)
            prompt = tokenizer.apply_chat_template(
                messages, tools=case.get("tools"), add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception:
            continue
        return prompt if is_whole(prompt, case) else None
    return None


def _simplify(message, read, developer):
    if message["role"] == "developer":
        message["role"] = developer
    content = message.pop("refusal", None) or message["content"] or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if part["text"])
    message["content"] = content
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    for each in message.get("tool_calls", ()):
        arguments = each["function"]["arguments"] or "{}"
        each["function"]["arguments"] = read(arguments if isinstance(arguments, str) else json.dumps(arguments))
