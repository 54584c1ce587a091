"""Text from tokens, against the tokenizers' own decoding."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

from router.text.detokenizer import Detokenizer, StopScanner
from router.text.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def byte_level(checkpoint):
    return Vocabulary(AutoTokenizer.from_pretrained(checkpoint("llama")), 300)


@pytest.fixture(scope="module")
def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "▁b"]
    tokenizer = LlamaTokenizer({piece: at for at, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")])
    return Vocabulary(tokenizer, len(pieces))


def transcribe(vocabulary, tokens, **options):
    detokenizer = Detokenizer(vocabulary, **options)
    for token in tokens:
        if detokenizer.push(token, False, True):
            break
    detokenizer.close()
    return detokenizer.pieces


@given(tokens=st.lists(st.integers(0, 299), max_size=30), skip=st.booleans())
def test_any_tokens_read_as_the_tokenizer_reads_them(byte_level, tokens, skip):
    truth = byte_level.tokenizer.decode(tokens, skip_special_tokens=skip)
    assert "".join(transcribe(byte_level, tokens, skip_special=skip)) == truth == byte_level.decode(tokens, skip)


@given(text=st.text("ab é日😀\n", max_size=20))
def test_no_character_is_split(byte_level, sentencepiece, text):
    for vocabulary in (byte_level, sentencepiece):
        tokens = vocabulary.encode(text, False)
        pieces = transcribe(vocabulary, tokens, starts_text=True)
        assert "".join(pieces) == vocabulary.tokenizer.decode(tokens) and "\ufffd" not in "".join(pieces)


def test_an_unfinished_character_at_the_end_becomes_a_replacement(byte_level, sentencepiece):
    for vocabulary in (byte_level, sentencepiece):
        tokens = vocabulary.encode("a日", False)[:-2]  # the first of its three bytes
        assert "".join(transcribe(vocabulary, tokens, starts_text=True)) == vocabulary.tokenizer.decode(tokens)
        assert transcribe(vocabulary, tokens)[-2:] == ["", "\ufffd"]


def test_a_stray_byte_leaves_the_character_before_it(sentencepiece):
    """The tokenizer replaces the whole run of bytes, which a stream cannot do once it has sent the character."""
    tokens = sentencepiece.tokenizer.convert_tokens_to_ids(["<0xE6>", "<0x97>", "<0xA5>", "<0x80>", "a"])
    assert transcribe(sentencepiece, tokens) == ["", "", "日", "\ufffd", "a", ""]


def test_a_long_run_of_undecodable_or_special_tokens_leaves_nothing_pending(byte_level):
    """A decoder that kept them, and read them again at each token, would take hours."""
    stray = byte_level.encode("日", False)[1]
    pieces = transcribe(byte_level, [stray] * 100_000 + [byte_level.tokenizer.eos_token_id] * 100_000, stops=["x"])
    assert pieces == ["\ufffd"] * 100_000 + [""] * 100_001


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    assert "".join(transcribe(sentencepiece, sentencepiece.encode("a b", False))) == " a b"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_scanner_stops_at_the_first_match_and_holds_back_no_more_than_it_must(pieces, stops):
    scanner, text, shown = StopScanner(stops, False), "", ""
    for piece in pieces:
        released, matched = scanner.feed(piece)
        text, shown = text + piece, shown + released
        if places := [text.find(stop) for stop in stops if stop in text]:
            assert shown == text[: min(places)] and text.startswith(matched, len(shown))
            return
        open_from = min(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops))
        assert matched is None and shown == text[:open_from]


def test_held_text_comes_out_at_the_end_and_a_match_may_be_kept(byte_level):
    tokens = byte_level.encode("x日本y", False)
    assert "".join(transcribe(byte_level, tokens, stops=["本yz"])) == "x日本y"
    assert "".join(transcribe(byte_level, tokens, stops=["日本"])) == "x"
    assert "".join(transcribe(byte_level, tokens, stops=["日本"], keep_stop=True)) == "x日本"
    assert Detokenizer(byte_level).scanner is None


def test_without_a_template_messages_are_joined(sentencepiece):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert sentencepiece.encode_chat(messages, None) == sentencepiece.tokenizer.encode("a\nb")
