"""The steps from a conversation to its prompt, for one tokenizer."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from router.errors import RequestError
from router.json_types import Json
from router.text.prompts.calls import write_calls_as_text
from router.text.prompts.control import ControlTokens
from router.text.prompts.effort import ReasoningEfforts, read_effort
from router.text.prompts.rendering import render
from router.text.prompts.template import Template
from router.text.tools import as_function

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class ChatOptions:
    variables: Json = field(default_factory=dict)  # a request's `chat_template_kwargs`
    reasoning_effort: str | None = None
    effort_is_preference: bool = False  # where the model cannot follow it, it is left out and not refused
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatFormat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", control: ControlTokens | None) -> None:
        """Without `control`, any text may spell a control token."""
        self._tokenizer = tokenizer
        self._control = control
        # By source: a tokenizer may have a second one for tools.
        self._templates: dict[str, tuple[Template, ReasoningEfforts]] = {}

    def prompt(self, messages: list[Json], tools: list[Json] | None, options: ChatOptions) -> str:
        """The rendered prompt. It holds `control.MARK` inside each spelling of a control token that must stay text."""
        variables = options.variables
        tools = [as_function(tool) for tool in tools] if tools else tools
        effort = read_effort(options.reasoning_effort)
        if self._control:
            try:
                messages = [self._control.mark_message(message) for message in messages]
                tools = self._control.mark_data(tools)
                variables = {name: self._control.mark_variable(value) for name, value in variables.items()}
            except RecursionError:
                raise RequestError("`messages` or `tools` are nested too deeply.", "messages") from None
        if not self._tokenizer.chat_template:
            return _without_template(messages, tools, None if options.effort_is_preference else effort)

        template, efforts = self._template(tools)
        if effort:
            has_system = messages[0]["role"] in ("system", "developer")
            try:
                variables = efforts.variables(effort, variables, has_system, has_tools=bool(tools))
            except RequestError:
                if not options.effort_is_preference:
                    raise
        ending = {
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
        }
        return render(template, messages, tools, variables | ending)

    def _template(self, tools: list[Json] | None) -> tuple[Template, ReasoningEfforts]:
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
        except ValueError:
            message = "The model has several chat templates and no default: start it with `chat_template`."
            raise RequestError(message, "messages") from None
        if source not in self._templates:
            template = Template(self._tokenizer, source)
            self._templates[source] = (template, ReasoningEfforts(template))
        return self._templates[source]


def _without_template(messages: list[Json], tools: list[Json] | None, effort: str | None) -> str:
    if tools:
        raise RequestError("The model has no chat template, so it cannot be told of `tools`.", "tools")
    if effort not in (None, "none"):
        raise RequestError(
            "The model has no chat template, so it has no use for `reasoning_effort`.", "reasoning_effort"
        )
    return "\n".join(message["content"] for message in write_calls_as_text(messages, None))
