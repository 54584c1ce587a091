"""Enforces `response_format`, text formats and `tool_choice` while decoding, with llguidance."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from router.errors import RequestError
from router.json_types import Json, JsonValue
from router.text.replies.constraint import Constraint, Effort
from router.text.replies.families import NAME
from router.text.replies.formats import ReplyFormat
from router.text.replies.lark import Arguments, LarkWriter
from router.text.replies.lark_terms import json_rule
from router.text.replies.schemas import restate
from router.text.replies.text_formats import MAX_PATTERN_LENGTH, TextFormat
from router.text.tools import INPUT, ToolChoice, as_function, input_grammar, name_of, read_tool_choice

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_PARAMETERS = {"type": "object", "additionalProperties": False}
ANY_OBJECT = {"type": "object"}


class Schema(NamedTuple):
    """A JSON schema or a grammar that a client wrote."""

    rule: str  # in Lark
    subject: str  # as a refusal names it
    param: str


class Grammar(NamedTuple):
    """Text only, so it is cheap to write and to send. Compiling it may take any time, or crash."""

    lark: str
    param: str
    schemas: tuple[Schema, ...]


class Grammars:
    """Compiles the constraints of one model. Threads may share it."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int, eos_ids: list[int], format: ReplyFormat
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        self._format = format

    def write(
        self,
        *,
        schema: Json | None,
        tools: list[Json] | None,
        tool_choice: str | Json | ToolChoice,
        parallel: bool,
        prompt_tail: str,
        text_format: TextFormat | None = None,
        schema_param: str = "response_format",
    ) -> Grammar | None:
        """None where nothing has to be enforced. A required or named call outranks `schema` and `text_format`."""
        choice = tool_choice if isinstance(tool_choice, ToolChoice) else read_tool_choice(tool_choice, tools)
        answer = _answer(schema, schema_param, text_format) if not choice.forced else None
        if not choice.forced and answer is None:
            return None
        param = answer.param if answer else "tools"
        functions = _functions(tools or [], choice)
        if functions and answer and not self._format.reads_own_spelling:
            message = f"This model cannot choose between a tool call and {param}. Use another tool_choice."
            raise RequestError(message, "tool_choice")
        schemas = [_of_tool(name, arguments) for name, arguments in functions.items()]
        if answer and schema != ANY_OBJECT:
            schemas.insert(0, answer)
        _, writer = self._require_loaded(param)
        parallel = parallel and not choice.single
        lark = self._write(writer, answer, functions, parallel, prompt_tail, choice.allows_text)
        return Grammar(lark, param, tuple(schemas))

    def enforces_inputs(self, tools: list[Json], choice: ToolChoice, prompt_tail: str) -> bool:
        """Whether a reply that is free to be text should be held to the grammars of its custom tools."""
        callable_tools = [tool for tool in tools if choice.allowed is None or name_of(tool) in choice.allowed]
        if choice.forced or not any(map(input_grammar, callable_tools)) or self._loaded is None:
            return False
        format = self._format
        if not format.reads_text_before_forced_calls:
            return False
        if format.thought.answer:  # an answer and a call are messages of different kinds
            return format.stage(prompt_tail) != "answering"
        _, writer = self._loaded
        return writer.call_token(format.spelling) is not None

    def check(self, grammar: Grammar) -> None:
        """Validates each schema alone, so that a refusal names its field. A warning (an approximation) refuses too."""
        for rule, subject, param in grammar.schemas:
            alone = LLMatcher.grammar_from_lark(f"start: {rule}")
            _, complaints = LLMatcher.validate_grammar_with_warnings(alone)
            if complaints:
                raise RequestError(f"{subject} cannot be enforced: {_reason(complaints[0])}", param)

    def build(self, counts: Mapping[Grammar, int]) -> dict[Grammar, list[Constraint]]:
        """The constraints of one HTTP request. `counts` says how many choices use each grammar."""
        effort = Effort()
        built = {}
        for grammar, count in counts.items():
            vocabulary, _ = self._require_loaded(grammar.param)
            matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar.lark), log_level=0)
            if matcher.is_error():
                raise RequestError(f"{grammar.param} cannot be enforced: {_reason(matcher.get_error())}", grammar.param)
            first = Constraint(matcher, self._vocab_size, self._eos_ids, grammar.param, effort)
            first.unwatched_mask()  # some limits show only now, while the request can still be refused
            built[grammar] = [first, *(first.copy() for _ in range(count - 1))]
        return built

    def compile(self, **request: JsonValue) -> Constraint | None:
        """`write`, `check` and `build` at once, in this process and without limits: only for trusted schemas."""
        grammar = self.write(**request)
        if grammar is None:
            return None
        self.check(grammar)
        return self.build({grammar: 1})[grammar][0]

    def _write(
        self,
        writer: LarkWriter,
        answer: Schema | None,
        functions: dict[str, Arguments],
        parallel: bool,
        tail: str,
        allows_text: bool,
    ) -> str:
        thought = self._format.thought
        stage = self._format.stage(tail)
        rules = []
        bodies = []
        lead = ""
        if answer:
            rules += writer.answer("" if stage == "answering" else thought.answer, answer.rule)
            bodies.append("answer")
        if functions:
            if stage == "answering" and thought.answer:
                raise RequestError("This model cannot call a tool inside a message that it continues.", "tool_choice")
            rules += writer.calls(self._format.spelling, functions, parallel)
            bodies.append("calls")
        if allows_text:
            rules += writer.text(thought, self._format.spelling)
            bodies.append("text")
        if stage == "thinking" or (stage == "fresh" and self._format.thinks):
            rules += writer.thought(thought)
            # GLM starts a new line before it thinks.
            gap = "" if thought.answer else r'"\n"?'
            skip = f" | {writer.literal(thought.close)}" if thought.skipped_by_close else ""
            lead = "thought" if stage == "thinking" else f"({gap} {writer.literal(thought.open)} thought{skip})?"
        return "\n".join([f"start: {lead} ({' | '.join(bodies)})", *rules])

    def load(self) -> None:
        """Reads the vocabulary now. That holds the GIL for up to seconds, so it is best done before any stream."""
        _ = self._loaded

    def _require_loaded(self, param: str) -> tuple[LLTokenizer, LarkWriter]:
        if self._loaded is None:
            raise RequestError(f"{param} cannot be enforced with this model's tokenizer.", param)
        return self._loaded

    @cached_property
    def _loaded(self) -> tuple[LLTokenizer, LarkWriter] | None:
        try:
            # Not llguidance.hf, which imports torch.
            backend = self._tokenizer.backend_tokenizer
            if backend.padding or backend.truncation:
                backend = Tokenizer.from_str(backend.to_str())  # a copy: the shared one keeps its settings
                backend.no_padding()
                backend.no_truncation()
            size = max(self._vocab_size, backend.get_vocab_size())
            vocabulary = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._eos_ids or None)
        except (AttributeError, ValueError):
            return None
        added = backend.get_added_tokens_decoder()
        special = {token.content: i for i, token in added.items() if vocabulary.is_special_token(i)}
        return vocabulary, LarkWriter(special)


def _answer(schema: Json | None, schema_param: str, text_format: TextFormat | None) -> Schema | None:
    if text_format and schema is not None:
        raise RequestError(f"{text_format.param} cannot go with a JSON schema: give only one.", text_format.param)
    if text_format:
        return Schema(text_format.rule, text_format.param, text_format.param)
    return None if schema is None else _schema(restate(schema), f"The schema of {schema_param}", schema_param)


def _functions(tools: list[Json], choice: ToolChoice) -> dict[str, Arguments]:
    """What the arguments must be, for each tool that may be called."""
    functions = {}
    for tool in tools:
        function = as_function(tool).get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError("Every tool needs a function with a name.", "tools")
        if choice.allowed is None or function["name"] in choice.allowed:
            functions[function["name"]] = _arguments(tool, function, choice.forced)
    return functions


def _arguments(tool: Json, function: Json, forced: bool) -> Arguments:
    name = function["name"]
    parameters = function.get("parameters") or NO_PARAMETERS
    if not re.fullmatch(NAME, name) or not name.isprintable():
        raise RequestError("A tool's name has 1 to 128 characters, and no spaces, quotes or brackets.", "tools")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"The parameters of tool {name} must describe an object.", "tools")
    grammar = input_grammar(tool)
    if grammar is None:
        return restate(parameters) | {"type": "object"}
    if grammar.syntax == "lark" and forced:  # only the parser of forced calls reads an input outside JSON
        return TextFormat.of_grammar(grammar.definition, "tools")
    pattern = {"pattern": f"^(?:{grammar.definition})$"} if grammar.syntax == "regex" else {}
    return parameters | {"properties": {INPUT: {"type": "string", **pattern}}, "additionalProperties": False}


def _of_tool(name: str, arguments: Arguments) -> Schema:
    if isinstance(arguments, TextFormat):
        return Schema(arguments.rule, f"The grammar of tool {name}", "tools")
    return _schema(arguments, f"The parameters of tool {name}", "tools")


def _schema(schema: Json, subject: str, param: str) -> Schema:
    nodes: list[JsonValue] = [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict):
            if any(len(pattern) > MAX_PATTERN_LENGTH for pattern in _patterns(node)):
                cause = f"a pattern has more than {MAX_PATTERN_LENGTH} characters"
                raise RequestError(f"{subject} cannot be enforced: {cause}.", param)
            nodes += node.values()
        elif isinstance(node, list):
            nodes += node
    return Schema(json_rule(schema), subject, param)


def _patterns(schema: Json) -> list[str]:
    by_name = schema.get("patternProperties")
    patterns = [schema.get("pattern"), *(by_name if isinstance(by_name, dict) else ())]
    return [pattern for pattern in patterns if isinstance(pattern, str)]


def _reason(complaint: str) -> str:
    """Without the grammar's source, our own line numbers, and advice on options that clients cannot set."""
    line = complaint.partition("\n")[0].partition(" Enable '")[0]
    line = re.sub(r"^(?:at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", line)
    line = re.sub(r"^(?:at )?(\d+)\(\d+\): ", r"in line \1: ", line)  # of a client's grammar
    cause = re.search(r"^error: (.*)", complaint, re.MULTILINE)  # of a regex, below a drawing of its place
    return f"{line[:120].removesuffix(' regex parse error:')} {cause[1][:120]}" if cause else line[:200]
