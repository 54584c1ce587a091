"""Turns `reasoning_effort` into the variables that a template understands, or refuses it."""

import re
from functools import cached_property

from router.errors import RequestError
from router.json_types import Json
from router.text.prompts.template import Template, probe_tool, say

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
ON = "on"  # at the model's own level
OFF = ("none", "no_think", "off")
MODELS_CHOICE = ("", "auto", "default")
SWITCHED_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "enabled"}
SWITCHED_OFF = {"enable_thinking": False, "thinking": False, "thinking_mode": "disabled"}
# Nemotron 3 has a variable for each level below its default.
FLAGS = {"minimal": "low_effort", "low": "low_effort", "medium": "medium_effort"}
QUESTION = [say("user", 1)]
THOUGHT = re.compile(r"[<\[◁][^<\[\s]*think", re.I)
EMPTY_THOUGHT = re.compile(r"think[^<>]*>\s*<[^<>]*(?:think|end)")


def read_effort(given: str | None) -> str | None:
    """None leaves the effort to the model."""
    effort = (given or "").strip().lower()
    return None if effort in MODELS_CHOICE else effort


class ReasoningEfforts:
    """How one template controls reasoning, as probes show: by an on/off switch, by levels, by both or by neither."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._switches: dict[tuple[bool, bool], list[str]] = {}

    def variables(self, effort: str, given: Json, has_system: bool, has_tools: bool) -> Json:
        """`given` are the request's own variables. They name the template's switch itself, so they win."""
        if effort in (*OFF, ON, *LEVELS):
            switches = self._working_switches(has_system, has_tools)
            wanted = self._off(switches) if effort in OFF else self._on(effort, switches)
            return wanted | given
        if self._is_templates_own(effort):
            return {"reasoning_effort": effort} | given
        raise _refusal(f"`reasoning_effort` must be one of none, {', '.join(LEVELS)}.")

    def _is_templates_own(self, effort: str) -> bool:
        """A level outside the usual scale, which the template names and acts on."""
        if not self._names(effort):
            return False
        prompt = self._prompt_at(effort)
        return bool(prompt) and prompt != self._prompt_at("probe2")

    def _names(self, value: str) -> bool:
        return f"'{value}'" in self._template.source or f'"{value}"' in self._template.source

    def _prompt_at(self, value: str) -> str:
        return self._template.probe(QUESTION, None, reasoning_effort=value, **SWITCHED_ON)

    def _off(self, switches: list[str]) -> Json:
        if switches:
            return {name: SWITCHED_OFF[name] for name in switches}
        for value, prompt in self._values.items():
            if value in OFF or EMPTY_THOUGHT.search(prompt.partition("probe1")[2]):
                return {"reasoning_effort": value}
        if self._values or self._always_reasons:
            raise _refusal("This model always reasons, so `reasoning_effort` cannot be none.")
        return {}

    def _on(self, level: str, switches: list[str]) -> Json:
        wanted: Json = {name: SWITCHED_ON[name] for name in switches}
        if level in FLAGS and FLAGS[level] in self._template.source:
            wanted[FLAGS[level]] = True
        offered = [value for value in reversed(LEVELS) if value in self._values]  # highest first, to win a tie
        if offered and level == ON:
            return wanted
        if offered:
            nearest = min(offered, key=lambda value: abs(LEVELS.index(value) - LEVELS.index(level)))
            wanted["reasoning_effort"] = nearest
        if wanted:
            return wanted
        if self._working_switches(has_system=False, has_tools=False):
            raise _refusal("This model's template ignores `reasoning_effort` beside a system message or `tools`.")
        if not self._always_reasons:
            raise _refusal("This model does not reason: leave out `reasoning_effort`, or set it to none.")
        if level in ("minimal", "low"):
            raise _refusal("This model always reasons in full: leave out `reasoning_effort`, or set it to high.")
        return {}

    def _working_switches(self, has_system: bool, has_tools: bool) -> list[str]:
        """Granite 3.3 heeds its switch only in its default system prompt."""
        with_system = has_system and self._template.keeps_system
        key = (with_system, has_tools)
        if key not in self._switches:
            messages = [say("system", 0), *QUESTION] if with_system else QUESTION
            tools = [probe_tool()] if has_tools else None
            self._switches[key] = [
                name
                for name in SWITCHED_ON
                if self._template.probe(messages, tools, **{name: SWITCHED_ON[name]})
                != self._template.probe(messages, tools, **{name: SWITCHED_OFF[name]})
            ]
        return self._switches[key]

    @cached_property
    def _values(self) -> dict[str, str]:
        """The values of the template's own `reasoning_effort`, lowest first, each with the prompt that it gives."""
        prompts = {value: self._prompt_at(value) for value in OFF + LEVELS}
        if len(set(prompts.values())) == 1:
            return {}
        known = set(filter(self._names, prompts))
        unknown = self._prompt_at("probe2")
        if "probe2" in unknown.lower():  # it prints any value, but the model knows OpenAI's three
            known |= {"low", "medium", "high"}
        elif unknown and unknown not in [prompts[value] for value in known]:  # its default has no name
            known.add("medium" if "high" in known else "high")
        return {value: prompt for value, prompt in prompts.items() if value in known and prompt}

    @cached_property
    def _always_reasons(self) -> bool:
        """The template opens a thought, or writes one into past answers, or only ever cuts them out."""
        template = self._template
        second_turn = template.probe([*QUESTION, say("assistant", 2), say("user", 3)])
        _, _, after_question = second_turn.partition("probe1")
        if THOUGHT.search(after_question):
            return True
        answer = {"role": "assistant", "content": "<think>probe2</think>probe3"}
        prompt = template.probe([*QUESTION, answer], add_generation_prompt=False)
        return "probe3" in prompt and "probe2" not in prompt


def _refusal(message: str) -> RequestError:
    return RequestError(message, "reasoning_effort")
