"""A chat template, and what it does with each kind of message, as learnt from small probes."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.text.prompts import kimi
from router.text.prompts.control import MARK

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A probe's texts. A template keeps a conversation if all of them reach the prompt.
PROBE_TEXT = re.compile(r"probe\d+")


def say(role: str, number: int) -> Json:
    """A probe's message, whose text can be found in the prompt by its number."""
    return {"role": role, "content": f"probe{number}"}


def probe_tool(**fields: JsonValue) -> Json:
    """A field that is None is left out."""
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
    function = {"name": "probe99", "description": "A tool.", "parameters": parameters} | fields
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class Template:
    """Each probe runs once, when its answer is first needed."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str) -> None:
        self._tokenizer = tokenizer
        self.source = source

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        """`variables` are the template's own, with `add_generation_prompt` and `continue_final_message`."""
        try:
            if tools and kimi.VARIABLE in self.source:
                tools = kimi.with_sorted_keys(tools)
                variables = variables | {kimi.VARIABLE: kimi.declare_tools(tools)}
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self.source, tokenize=False, **variables
            )
        except (TemplateError, TypeError) as error:
            cause = str(error).replace(MARK, "")[:200]
        except MemoryError:  # says nothing of the template
            raise
        except Exception as error:  # transformers' own messages may quote the conversation
            cause = type(error).__name__
            if str(error).startswith("continue_final_message"):
                cause = "it rewrites the final message, so `continue_final_message` cannot continue it."
        raise RequestError(f"The model's chat template cannot render `messages`: {cause}", "messages")

    def probe(self, messages: list[Json], tools: list[Json] | None = None, **variables: JsonValue) -> str:
        """The prompt, or "" where the template refuses."""
        try:
            return self.render(messages, tools, {"add_generation_prompt": True} | variables)
        except RequestError:
            return ""

    def _keeps(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        given = set(PROBE_TEXT.findall(str([messages, tools])))
        rendered = set(PROBE_TEXT.findall(self.probe(messages, tools)))
        return given <= rendered

    # Roles

    @cached_property
    def knows_developer(self) -> bool:
        """Many templates print any role, even one that the model has never seen."""
        prompt = self.probe([say("developer", 1), say("user", 2)])
        unknown = self.probe([say("stranger", 1), say("user", 2)])
        return "probe1" in prompt and prompt != unknown.replace("stranger", "developer")

    @cached_property
    def keeps_system(self) -> bool:
        """Some of Mistral's templates show it only while the last message is the user's."""
        return self._keeps([say("system", 1), say("user", 2), say("assistant", 3)])

    @cached_property
    def keeps_second_system(self) -> bool:
        return self._keeps([say("system", 1), say("system", 2), say("user", 3)])

    @cached_property
    def keeps_later_system(self) -> bool:
        return self._keeps([say("system", 1), say("user", 2), say("assistant", 3), say("system", 4), say("user", 5)])

    @cached_property
    def needs_alternation(self) -> bool:
        return not self._keeps([say("user", 1), say("user", 2)])

    # Tools

    @cached_property
    def shows_tools(self) -> bool:
        return self._keeps([say("user", 1)], [probe_tool()])

    @cached_property
    def needs_description(self) -> bool:
        return not self._keeps([say("user", 1)], [probe_tool(description=None)])

    @cached_property
    def needs_parameters(self) -> bool:
        return not self._keeps([say("user", 1)], [probe_tool(parameters=None)])

    @cached_property
    def needs_text_defaults(self) -> bool:
        """gpt-oss's template joins the default of an enum to a string."""
        parameters = {"type": "object", "properties": {"depth": {"type": "integer", "enum": [1, 2], "default": 1}}}
        return not self._keeps([say("user", 1)], [probe_tool(parameters=parameters)])

    # Past calls

    def _tool_round(
        self, *numbers: int, arguments: JsonValue = None, id: str = "abcdefg", content: str = ""
    ) -> list[Json]:
        """A message with a call for each two-digit number, and their results. The ids have nine characters."""
        if arguments is None:
            arguments = "{}" if self.needs_text_arguments else {}
        calls: list[Json] = [
            {"id": f"{id}{number}", "type": "function", "function": {"name": f"probe{number}", "arguments": arguments}}
            for number in numbers
        ]
        if self.is_kimi:  # it shows a call's name only as part of the id
            calls = [call | {"id": f"functions.{call['function']['name']}:9"} for call in calls]
        results = [say("tool", 100 + number) | {"tool_call_id": f"{id}{number}"} for number in numbers]
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def _call_prompt(self, **fields: JsonValue) -> str:
        return self.probe([say("user", 1), *self._tool_round(10, **fields)])

    @cached_property
    def needs_text_arguments(self) -> bool:
        """Most templates take an object. DeepSeek's join a string, and some would print an object as Python does."""
        as_object = self._call_prompt(arguments={"port": "probe2"})
        return self.takes_text_arguments and ("probe2" not in as_object or "{'port'" in as_object)

    @cached_property
    def takes_text_arguments(self) -> bool:
        return "probe2" in self._call_prompt(arguments='{"port": "probe2"}')

    @cached_property
    def needs_nine_character_ids(self) -> bool:
        return bool(self._call_prompt()) and not self._call_prompt(id="call_abcdefghijkl")

    @cached_property
    def numbers_calls_by_message(self) -> bool:
        """Whether the template writes Kimi's ids itself, and counts from 0 in each message."""
        return "functions.probe11:0" in self.probe([say("user", 1), *self._tool_round(10), *self._tool_round(11)])

    @cached_property
    def shows_calls(self) -> bool:
        return "probe10" in PROBE_TEXT.findall(self._call_prompt())

    @cached_property
    def shows_results(self) -> bool:
        return "probe110" in self._call_prompt()

    @cached_property
    def keeps_parallel_calls(self) -> bool:
        return self._keeps([say("user", 1), *self._tool_round(10, 11)])

    @cached_property
    def keeps_preamble(self) -> bool:
        """Whether the text beside a call reaches the prompt once the turn is over."""
        return self._keeps(
            [say("user", 1), *self._tool_round(10, content="probe2"), say("assistant", 3), say("user", 4)]
        )

    # Formats that a template uses without writing all of them

    @cached_property
    def is_deepseek(self) -> bool:
        return "<｜tool▁sep｜>" in self._call_prompt()

    @cached_property
    def fences_arguments(self) -> bool:
        """DeepSeek V3 and R1 do, and V3.1 does not."""
        return self.is_deepseek and "```json" in self._call_prompt()

    @cached_property
    def is_harmony(self) -> bool:
        return "<|channel|>commentary" in self._call_prompt()

    @cached_property
    def is_lfm(self) -> bool:
        return "<|tool_call_start|>" in self._tokenizer.get_added_vocab()

    @cached_property
    def is_kimi(self) -> bool:
        return "<|tool_call_argument_begin|>" in self.source or "<|im_middle|>" in self.source
