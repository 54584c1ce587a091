"""POST /tokenize and /detokenize. Both may run in a helper process, so they return their response as bytes."""

from router.api.conversation import encode_conversation
from router.api.http import parse
from router.api.input_processor import InputProcessor
from router.api.long_json import dumps
from router.api.schemas import DetokenizeRequest, TokenizeRequest
from router.errors import RequestError

MAX_TOKENS = 1 << 21  # not the context: clients count a text's tokens to learn how much of it to cut


def tokenize(processor: InputProcessor, data: bytes) -> bytes:
    body = parse(data, TokenizeRequest)
    vocabulary = processor.vocabulary
    processor.check_model(body.model)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either `prompt` or `messages`.", "prompt")
    if body.prompt is None:
        tokens = encode_conversation(body, vocabulary, MAX_TOKENS)
    else:
        tokens = vocabulary.encode(body.prompt, body.add_special_tokens, "prompt", MAX_TOKENS)
    fields = {"tokens": tokens, "count": len(tokens), "max_model_len": processor.model.max_model_len}
    if body.return_token_strs:
        fields["token_strs"] = list(map(vocabulary.text_of, tokens))
    return dumps(fields).encode()


def detokenize(processor: InputProcessor, data: bytes) -> bytes:
    body = parse(data, DetokenizeRequest)
    processor.check_model(body.model)
    if len(body.tokens) > MAX_TOKENS:
        raise RequestError(f"`tokens` holds more than {MAX_TOKENS} ids.", "tokens")
    text = processor.vocabulary.decode(processor.vocabulary.check(body.tokens, "tokens"), body.skip_special_tokens)
    return dumps({"prompt": text, "text": text}).encode()  # vLLM's name and SGLang's
