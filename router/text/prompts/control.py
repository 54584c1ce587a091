"""Keeps text that spells a control token from becoming one.

Before rendering, `ControlTokens` puts a mark inside each such spelling, so that the template's own control tokens are
the only whole ones in the prompt. `LiteralEncoder` then takes the marks out, and encodes what they were in as text.

transformers' `sanitize_control_tokens` would not do: it leaves out the keys of tool schemas and arguments, takes the
assistant's own <think> for text, and tokenises a prompt whole.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer

from router.json_types import Json, JsonValue
from router.text.prompts.messages import REASONING_FIELDS, reasoning_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Digits pass unchanged through `tojson`, `trim` and `upper`.
MARK = str(10**23 + secrets.randbelow(10**23))

BRACKETED = re.compile(r"<.+>|\[.+\]")
# Gemma has tokens such as <table> and <b>, which stand for themselves.
HTML_TAG = re.compile(r"</?(?!think|tool)[a-z][a-z0-9]*>")
# What a model writes inside its own turn, by the names that vocabularies give it.
REPLY_MARKUP = re.compile(
    r'think|call|arg|tool.sep|function|parameter|python_tag|DSML|<\|"\|>|\|channel>|<channel', re.I
)
THINK_TAG_START = re.compile(r"<(?=/?think>)")
# Templates look these up or compare with them, so they must stay as they are.
STRUCTURAL_WORDS = frozenset(
    {"type", "function", "name", "description", "parameters", "arguments", "id", "properties", "required", "items"}
    | {"enum", "default", "object", "array", "string", "number", "integer", "boolean", "text", "title"}
)


class ControlTokens:
    """The special tokens, and the other added tokens that are markup."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        templates = str(tokenizer.chat_template)
        declared = {*tokenizer.all_special_tokens, *(getattr(tokenizer, "chat_control_tokens", None) or ())}
        self.ids: dict[str, int] = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (token.special or token.content in declared or _is_markup(token.content, templates))
        }
        self._known = frozenset(self.ids.values()) - {tokenizer.unk_token_id}
        self.whole = re.compile(_any_of(self.ids))
        self._start = _first_character_of(self.ids)
        self._start_of_turn_marker = _first_character_of(text for text in self.ids if not REPLY_MARKUP.search(text))

    def are_all_spelt(self, ids: list[int], text: str) -> bool:
        """False where a normaliser made a control token out of other characters, such as full-width ones."""
        return sum(token in self._known for token in ids) <= len(self.whole.findall(text))

    def mark_message(self, message: Json) -> Json:
        """The assistant writes thinking and calls, and instructions may show them. Neither may open or end a turn."""
        start = self._start if message["role"] in ("user", "tool") else self._start_of_turn_marker
        marked = {}
        for key, value in message.items():
            if key == "role":
                marked[key] = value
            elif key in ("content", *REASONING_FIELDS) and isinstance(value, str):
                marked[key] = _mark(start, value)
            else:
                marked[_mark(self._start, key)] = self.mark_data(value)
        if message["role"] == "assistant":
            marked["content"] = _mark_quoted_thought(marked["content"], has_reasoning=bool(reasoning_of(message)))
        return marked

    def mark_variable(self, value: JsonValue) -> JsonValue:
        """A template compares a variable's string with its own, as in `mode == "think"`, and makes no tag of it."""
        return _mark(self._start, value) if isinstance(value, str) else self.mark_data(value)

    def mark_data(self, value: JsonValue) -> JsonValue:
        """Every string and key of a JSON value."""
        if isinstance(value, dict):
            return {self.mark_data(key): self.mark_data(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.mark_data(each) for each in value]
        if not isinstance(value, str) or value in STRUCTURAL_WORDS:
            return value
        text = _mark(self._start, value)
        # Templates make tags of names and keys, as in `<{{ key }}>`, which could complete a control token.
        if text and self.whole.search(f"<{text} </{text}"):
            text = MARK + text
        if text and self.whole.search(f"<{text}> </{text}>"):
            text += MARK  # at the end, so that keys sort as before
        return text


class LiteralEncoder:
    """A clone of the tokenizer that knows each control token only under a secret alias. The two share their model."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", control: ControlTokens) -> None:
        backend = tokenizer.backend_tokenizer
        self._control = control
        self._secret = secrets.token_hex(8)
        self._clone = Tokenizer(backend.model)
        self._clone.normalizer = backend.normalizer
        self._clone.pre_tokenizer = backend.pre_tokenizer
        added = {index: self._alias(token) for index, token in tokenizer.added_tokens_decoder.items()}
        self._clone.add_tokens(list(added.values()))
        self._originals = {self._clone.token_to_id(token.content): [index] for index, token in added.items()}
        for text, index in control.ids.items():
            # A SentencePiece model holds control tokens among its pieces, and may reach one from plain text.
            if backend.model.token_to_id(text) == index and index != tokenizer.unk_token_id:
                self._originals[index] = [token.id for char in text for token in backend.model.tokenize(char)]

    def _alias(self, token: AddedToken) -> AddedToken:
        if token.content not in self._control.ids:
            return token
        return AddedToken(self._secret + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def encode(self, marked: str) -> list[int]:
        text = self._control.whole.sub(lambda found: self._secret + found[0], marked).replace(MARK, "")
        ids = self._clone.encode(text, add_special_tokens=False).ids
        return [original for token in ids for original in self._originals.get(token, (token,))]


def _is_markup(text: str, templates: str) -> bool:
    if BRACKETED.fullmatch(text) and not HTML_TAG.fullmatch(text):
        return True
    return text in templates and bool(re.search(r"[<\[\]|｜◁]", text))


def _mark_quoted_thought(content: str, has_reasoning: bool) -> str:
    """Templates cut an answer at these tags. That is right only for those of a thought at its start."""
    thought, closing, answer = content.partition("</think>")
    opened_by_prompt = "<think>" not in thought and not has_reasoning
    if opened_by_prompt or thought.lstrip().startswith("<think>"):
        return thought + closing + _mark(THINK_TAG_START, answer)
    return _mark(THINK_TAG_START, content)


def _mark(start: re.Pattern[str], text: str) -> str:
    return start.sub(lambda found: found[0] + MARK, text)


def _first_character_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches only the first character of each text, by lookahead, so that overlapping spellings are all found."""
    branches = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first_character(texts).items()]
    return re.compile("|".join(branches) or "(?!)")


def _any_of(texts: Iterable[str]) -> str:
    """A pattern in the shape of a trie: a vocabulary may have thousands of tokens that start alike. Longest first."""
    texts = list(texts)
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first_character(texts).items()]
    if "" in texts:
        branches.append("")
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


def _by_first_character(texts: Iterable[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for text in filter(None, texts):
        rests[text[0]].append(text[1:])
    return rests
