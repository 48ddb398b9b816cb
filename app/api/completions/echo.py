"""Spells a completion's tokens and logprobs, and the prompt that `echo` puts before them."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from app.api.completions.structs import CompletionLogprobs
from app.api.openai.structs import encoded
from engine import Logprob, Tokenizer


class TextCursor:
    """Follows a text's bytes, to say at which character each token begins."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, spelt: bytes) -> str:
        text = self._utf8.decode(spelt)
        self.offset += len(text)
        return text


class Echo(NamedTuple):
    text: str
    logprobs: CompletionLogprobs  # empty unless the prompt was scored


def echo_of(
    given: str | list[int], tokens: Sequence[int], logprobs: Sequence[Logprob] | None, tokenizer: Tokenizer
) -> Echo:
    """`given` is the prompt as the client sent it, and `logprobs` starts at its second token."""
    pieces = list(tokenizer.prompt_bytes(tokens))
    has_added_bos = isinstance(given, str) and not given.startswith(token_name(tokens[0], tokenizer))
    if has_added_bos and tokens[0] in tokenizer.special:
        pieces[0] = b""

    cursor = TextCursor()
    entries = CompletionLogprobs()
    texts = []
    for position, token in enumerate(tokens):
        if logprobs is not None:
            logprob = logprobs[position - 1] if position else None
            add_entry(entries, token, logprob, cursor.offset, tokenizer)
        texts.append(cursor.advance(pieces[position]))
    return Echo(given if isinstance(given, str) else "".join(texts), entries)


def add_entry(
    entries: CompletionLogprobs, token: int, logprob: Logprob | None, offset: int, tokenizer: Tokenizer
) -> None:
    entries.tokens.append(token_name(token, tokenizer))
    entries.text_offset.append(offset)
    entries.token_logprobs.append(logprob.value if logprob else None)
    entries.top_logprobs.append(encoded(alternatives(logprob, tokenizer)) if logprob else None)


def alternatives(logprob: Logprob, tokenizer: Tokenizer) -> dict[str, float]:
    by_name: dict[str, float] = {}
    # Two tokens may be spelt alike. The likelier comes first, and is the one kept.
    for token, value in [*logprob.top, (logprob.token, logprob.value)]:
        by_name.setdefault(token_name(token, tokenizer), value)
    return by_name


def token_name(token: int, tokenizer: Tokenizer) -> str:
    spelt = tokenizer.token_bytes(token)
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
