"""The model's next turn in a conversation: what it may write, and what is needed to read that."""

from collections.abc import Sequence

from router.api.answer_format import AnswerFormat
from router.api.conversation import Conversation
from router.api.input_processor import InputProcessor
from router.errors import RequestError
from router.json_types import JsonValue
from router.text.replies.grammar import Grammar
from router.text.tools import read_tool_choice, with_types_only

MAX_TOOL_VALUES = 1 << 18  # in all of `tools`, which the front end keeps for its reply parser


class Turn:
    """It keeps none of the messages, since it may be pickled back from a helper process."""

    prompt_tail: str  # set by `begin`

    def __init__(self, processor: InputProcessor, conversation: Conversation) -> None:
        self.choice = read_tool_choice(conversation.tool_choice, conversation.tools)
        self.tools = None if conversation.tool_choice == "none" else conversation.tools or None
        self.parallel_tool_calls = conversation.parallel_tool_calls
        self.num_earlier_calls = sum(len(message.get("tool_calls") or ()) for message in conversation.messages)
        if self.tools and not self.choice.forced and not processor.replies.calls_tools:
            raise RequestError("The model has no known tool-call format: use a required `tool_choice`.", "tool_choice")
        if _count_values(self.tools) > MAX_TOOL_VALUES:
            raise RequestError(f"`tools` holds more than {MAX_TOOL_VALUES} JSON values.", "tools")

    def begin(self, processor: InputProcessor, prompt: Sequence[int], answer: AnswerFormat | None) -> Grammar | None:
        """Notes where the prompt leaves off, and returns the grammar of the reply, if it needs one."""
        self.prompt_tail = processor.prompt_tail(prompt)
        grammars = processor.grammars
        if answer is None and self.tools and grammars.enforces_inputs(self.tools, self.choice, self.prompt_tail):
            self.choice = self.choice._replace(forced=True, allows_text=True)
            self.tools = [with_types_only(tool) for tool in self.tools]
        return grammars.write(
            **(answer or AnswerFormat())._asdict(),
            tools=self.tools,
            tool_choice=self.choice,
            parallel=self.parallel_tool_calls,
            prompt_tail=self.prompt_tail,
        )


def _count_values(value: JsonValue) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_count_values, value)) if isinstance(value, list) else 1
