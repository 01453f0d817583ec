"""The bodies of /tokenize and /detokenize."""

from forerun.api import checks
from forerun.api.frontend import MAX_CHARACTERS, Frontend
from forerun.api.native import Reply
from forerun.api.tools import read_offer
from forerun.errors import RequestError
from forerun.server.bodies import MAX_ANSWERS, DetokenizeBody, TokenizeBody

MAX_BATCH_TOKENS = 2**22  # in one /tokenize response


def tokenize(frontend: Frontend, body: TokenizeBody) -> Reply:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages")
    limit = {"max_model_len": frontend.ready.context_length}
    special = body.add_special_tokens is not False
    if isinstance(body.prompt, list):
        batch = _tokenize_batch(frontend, checks.items("prompt", body.prompt, MAX_ANSWERS), special)
        return {"tokens": batch, "count": list(map(len, batch))} | limit
    if body.messages is None:
        tokens = frontend.tokenize_text("prompt", body.prompt, special)
    else:
        offer = read_offer(body.tools, None, True)
        tokens = frontend.tokenize_chat(body.messages, body.chat_template_kwargs, offer=offer)
    return {"tokens": tokens, "count": len(tokens)} | limit


def _tokenize_batch(frontend: Frontend, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    batch, token_count = [], 0
    for text in texts:
        batch.append(frontend.tokenize_text("prompt", text, add_special_tokens))
        token_count += len(batch[-1])
        if token_count > MAX_BATCH_TOKENS:
            raise RequestError(f"The prompts have more than {MAX_BATCH_TOKENS} tokens in total. Send smaller batches")
    return batch


def detokenize(frontend: Frontend, body: DetokenizeBody) -> Reply:
    tokenizer = frontend.need_tokenizer("This route")
    batched = bool(body.tokens) and isinstance(body.tokens[0], list)
    texts = []
    for given in checks.items("tokens", body.tokens, MAX_ANSWERS) if batched else [body.tokens]:
        tokens = checks.token_ids("tokens", checks.items("tokens", given, MAX_CHARACTERS), frontend.ready.vocab_size)
        texts.append(tokenizer.decode(tokens, body.skip_special_tokens is not False))
    return {"text": texts if batched else texts[0]}
