"""POST /tokenize and /detokenize. Both may run in a helper process, so they return their response as bytes."""

from router.api.conversation import conversation_of
from router.api.http import parse
from router.api.input_processor import MAX_COUNTED_TOKENS, InputProcessor
from router.api.long_json import dumps
from router.api.schemas import DetokenizeRequest, TokenizeRequest
from router.errors import RequestError


def tokenize(processor: InputProcessor, data: bytes) -> bytes:
    body = parse(data, TokenizeRequest)
    vocabulary = processor.vocabulary
    processor.check_model(body.model)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either `prompt` or `messages`.", "prompt")
    if body.prompt is None:
        tokens = conversation_of(body).encode(vocabulary, MAX_COUNTED_TOKENS)
    else:
        tokens = vocabulary.encode(body.prompt, body.add_special_tokens, "prompt", MAX_COUNTED_TOKENS)
    fields = {"tokens": tokens, "count": len(tokens), "max_model_len": processor.model.max_model_len}
    if body.return_token_strs:
        fields["token_strs"] = list(map(vocabulary.text_of, tokens))
    return dumps(fields).encode()


def detokenize(processor: InputProcessor, data: bytes) -> bytes:
    body = parse(data, DetokenizeRequest)
    processor.check_model(body.model)
    if len(body.tokens) > MAX_COUNTED_TOKENS:
        raise RequestError(f"`tokens` holds more than {MAX_COUNTED_TOKENS} ids.", "tokens")
    text = processor.vocabulary.decode(processor.vocabulary.check(body.tokens, "tokens"), body.skip_special_tokens)
    return dumps({"prompt": text, "text": text}).encode()  # vLLM's name and SGLang's
