"""Enforces `response_format` and `tool_choice` while decoding, with llguidance."""

import re
import threading
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from router.agents.families import NAME
from router.agents.lark import LarkWriter, json_rule
from router.agents.replies import ReplyFormat
from router.errors import RequestError

NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_ids: list[int], param: str) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._param = param

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab_size, self._eos_ids, self._param)

    def mask(self) -> np.ndarray:
        """The tokens that may come next: token t is bit t % 32 of word t // 32."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: (self._vocab_size + 31) // 32].copy()
        may_end = self._matcher.is_accepting()
        for token in self._eos_ids:  # llguidance would allow one that is also ordinary text
            bit = np.uint32(1 << token % 32)
            words[token // 32] = words[token // 32] | bit if may_end else words[token // 32] & ~bit
        if self._matcher.is_error() or not words.any():
            raise self._failure()
        return words.view(np.int32)

    def advance(self, token: int) -> None:
        if token in self._eos_ids and self._matcher.is_accepting():
            return
        if not self._matcher.consume_token(token):
            raise self._failure()

    def _failure(self) -> RequestError:
        # llguidance's own message quotes the text so far.
        reason = self._matcher.stop_reason()
        return RequestError(f"The grammar of {self._param} could not be followed further ({reason}).", self._param)


class Grammars:
    """Compiles the constraints of one model. Threads may share it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: list[int], format: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        self._format = format
        self._lock = threading.Lock()
        self._loaded: tuple[LLTokenizer, LarkWriter] | None = None

    def compile(
        self,
        *,
        schema: dict | None,
        tools: list[dict] | None,
        tool_choice: str | dict,
        parallel: bool,
        prompt_tail: str,
    ) -> Constraint | None:
        """None where nothing has to be enforced. A required or named call outranks the schema."""
        forced = tool_choice not in ("auto", "none")
        if not forced and schema is None:
            return None
        functions = _functions(tools or [], tool_choice)
        if functions and not forced and not self._format.reads_own_spelling:
            message = "This model cannot choose between a tool call and response_format. Use another tool_choice."
            raise RequestError(message, "tool_choice")
        schema, param = (None, "tools") if forced else (schema, "response_format")
        if schema is not None:
            _check(schema, "The schema of response_format", "response_format")
        for name, parameters in functions.items():
            _check(parameters, f"The parameters of tool {name}", "tools")
        vocabulary, writer = self._load(param)
        # A named choice asks for exactly one call.
        lark = self._write(writer, schema, functions, parallel and isinstance(tool_choice, str), prompt_tail)
        matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        if matcher.is_error():
            raise RequestError(f"{param} cannot be enforced: {_reason(matcher.get_error())}", param)
        constraint = Constraint(matcher, self._vocab_size, self._eos_ids, param)
        constraint.mask()  # some limits show only now, while the request can still be refused
        return constraint

    def _write(self, writer: LarkWriter, schema: dict | None, functions: dict, parallel: bool, tail: str) -> str:
        thought, stage = self._format.thought, self._format.stage(tail)
        rules, bodies, lead = [], [], ""
        if schema is not None:
            rules += writer.answer("" if stage == "answering" else thought.answer, schema)
            bodies.append("answer")
        if functions:
            if stage == "answering" and thought.answer:
                raise RequestError("This model cannot call a tool inside a message that it continues.", "tool_choice")
            rules += writer.calls(self._format.spelling, functions, parallel)
            bodies.append("calls")
        if stage == "thinking" or (stage == "fresh" and self._format.thinks):
            rules += writer.thought(thought)
            # GLM starts a new line before it thinks.
            gap = "" if thought.answer else r'"\n"?'
            lead = "thought" if stage == "thinking" else f"({gap} {writer.literal(thought.open)} thought)?"
        return "\n".join([f"start: {lead} ({' | '.join(bodies)})", *rules])

    def _load(self, param: str) -> tuple[LLTokenizer, LarkWriter]:
        with self._lock:
            if self._loaded is None:
                try:
                    # Not llguidance.hf, which imports torch. The copy keeps the shared tokenizer's settings.
                    backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
                    backend.no_padding()
                    backend.no_truncation()
                    size = max(self._vocab_size, backend.get_vocab_size())
                    vocabulary = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._eos_ids or None)
                except (AttributeError, ValueError) as error:
                    raise RequestError(f"{param} cannot be enforced with this model's tokenizer.", param) from error
                added = backend.get_added_tokens_decoder()
                special = {token.content: i for i, token in added.items() if vocabulary.is_special_token(i)}
                self._loaded = vocabulary, LarkWriter(special)
            return self._loaded


def _functions(tools: list[dict], choice: str | dict) -> dict[str, dict]:
    """The schema of the arguments of each tool that may be called."""
    if choice == "none" or (choice == "auto" and not tools):
        return {}
    offered = [tool.get("function") for tool in tools]
    functions = {}
    for function in offered:
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError("Every tool needs a function with a name.", "tools")
        functions[function["name"]] = function.get("parameters") or NO_PARAMETERS
    if choice not in ("auto", "required"):
        named = choice.get("function") if isinstance(choice, dict) else None
        if not isinstance(named, dict) or not isinstance(named.get("name"), str):
            raise RequestError("tool_choice must be auto, none, required or a named function.", "tool_choice")
        if named["name"] not in functions:
            raise RequestError("tool_choice names a function that is not in tools.", "tool_choice")
        functions = {named["name"]: functions[named["name"]]}
    if not functions:
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    for name, parameters in functions.items():
        if not re.fullmatch(NAME, name) or not name.isprintable():
            raise RequestError("A tool's name has 1 to 128 characters, and no spaces, quotes or brackets.", "tools")
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise RequestError(f"The parameters of tool {name} must describe an object.", "tools")
    return {name: parameters | {"type": "object"} for name, parameters in functions.items()}


def _check(schema: dict, subject: str, param: str) -> None:
    """Alone, so that the refusal names its field. A warning means an approximation, so it refuses too."""
    grammar = LLMatcher.grammar_from_lark(f"start: {json_rule(schema)}")
    if complaints := LLMatcher.validate_grammar_with_warnings(grammar)[1]:
        raise RequestError(f"{subject} cannot be enforced: {_reason(complaints[0])}", param)


def _reason(complaint: str) -> str:
    """Without the grammar's source, its line numbers, and advice on options that clients cannot set."""
    line = complaint.partition("\n")[0].partition(" Enable '")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:200]
