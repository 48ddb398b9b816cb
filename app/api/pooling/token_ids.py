"""Checks that token ids to embed are the model's own. Another tokenizer's would give a wrong vector."""

from app.errors import ApiError
from engine import Model, PromptTooLong, Tokenizer

LANGCHAIN_ADVICE = (
    "LangChain's OpenAIEmbeddings sends the ids of OpenAI's tokenizer, unless it is given "
    "check_embedding_ctx_length=False."
)
# Only this many leading tokens are decoded and encoded again, which bounds the work.
SAMPLE_TOKENS = 256
# A sample may end inside a word or a character, so its last tokens may come back differently.
SAMPLE_EDGE_TOKENS = 32


def checked_ids(ids: list[int], model: Model, limit: int | None) -> list[int]:
    """Token ids are read as they are, markers and all."""
    if ids and (fault := sign_of_other_tokenizer(ids, model)):
        message = f"The token ids in 'input' {fault}. Send texts, or ids from /tokenize. {LANGCHAIN_ADVICE}"
        raise ApiError(message, param="input", code="invalid_value")
    if limit is None and len(ids) > model.context:
        raise PromptTooLong(len(ids), model.context)
    if limit is None or len(ids) <= limit:
        return ids
    end = list(model.tokenizer.end)
    kept_end = end if len(end) < limit else []
    return ids[: limit - len(kept_end)] + kept_end


def sign_of_other_tokenizer(ids: list[int], model: Model) -> str | None:
    if min(ids) < 0 or max(ids) >= model.size:
        return f"must be from 0 to {model.size - 1}"
    start, end = list(model.tokenizer.start), list(model.tokenizer.end)
    text_ids = ids[len(start) : len(ids) - len(end)]
    if [*start, *text_ids, *end] != ids:
        sides = [f"{side} with {markers}" for side, markers in (("start", start), ("end", end)) if markers]
        return f"must {' and '.join(sides)}, as this model's inputs do"
    # One marker is no proof: its id may be that of a quotation mark or a "!" in the other vocabulary.
    if not (start and end) and not survives_round_trip(text_ids, model.tokenizer):
        return "are not how this model's tokenizer splits the text that they spell"
    return None


def survives_round_trip(ids: list[int], tokenizer: Tokenizer) -> bool:
    """Foreign ids spell a jumble of pieces, which the tokenizer usually splits in other places."""
    spelt = b"".join(map(tokenizer.token_bytes, ids[:SAMPLE_TOKENS])).decode(errors="replace")
    compared = SAMPLE_TOKENS - SAMPLE_EDGE_TOKENS if len(ids) > SAMPLE_TOKENS else None
    # A first space may be the text's or the tokenizer's, and a marker may have been real or only text.
    return any(
        encode(text)[:compared] == ids[:compared]
        for text in (spelt, spelt.removeprefix(" "))
        for encode in (tokenizer.encode, tokenizer.encode_plain)
    )
