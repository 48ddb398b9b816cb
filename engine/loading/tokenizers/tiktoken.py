"""Reads a pickled `tiktoken.Encoding` as a byte-level BPE. It needs no tiktoken, and runs no code."""

import pickle
import re
from pathlib import Path
from typing import Annotated

import msgspec
import tokenizers
from msgspec import Meta, Struct
from tokenizers import decoders, pre_tokenizers

from engine.loading.files.pickles import StandIn
from engine.text.json_tokenizer import BYTE_OF, JsonTokenizer

CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
BOS = "<|bos|>"
# The two libraries' regular expressions differ in possessive intervals, such as {1,3}+, and in `$`.
READ_DIFFERENTLY = re.compile(r"[0-9,]\}\+|(?<!\\)\$")

# The bound keeps a damaged id from making a huge table of unused ones.
TokenId = Annotated[int, Meta(ge=0, lt=1 << 22)]


class Encoding(Struct):
    pat_str: str
    mergeable_ranks: dict[bytes, TokenId]
    special_tokens: dict[str, TokenId]


class EncodingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[StandIn]:
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise pickle.UnpicklingError(f"it names {module}.{name}, and code is never run from a pickle")
        # A class of its own, since a pickle can set attributes on what it names.
        return type(name, (StandIn,), {})


def is_tiktoken(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return False
    return start.startswith(b"\x80") and b"tiktoken.core" in start


def from_tiktoken(path: Path) -> JsonTokenizer:
    encoding = read_encoding(path)
    ranks = encoding.mergeable_ranks
    pieces = {spelt(token): rank for token, rank in ranks.items()}
    # Like tiktoken, it takes a word that is in the vocabulary whole, whatever its merges would give.
    model = tokenizers.models.BPE(pieces | encoding.special_tokens, merges_of(ranks), ignore_merges=True)
    inner = tokenizers.Tokenizer(model)
    words = pre_tokenizers.Split(tokenizers.Regex(encoding.pat_str), behavior="removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(encoding.special_tokens))

    tokenizer = JsonTokenizer(inner)
    if BOS in encoding.special_tokens:
        tokenizer.start = [encoding.special_tokens[BOS]]
    return tokenizer


def read_encoding(path: Path) -> Encoding:
    with path.open("rb") as file:
        fields = vars(EncodingUnpickler(file).load())
    if not fields:
        raise ValueError("it holds only the name of one of tiktoken's own encodings")
    encoding = msgspec.convert(fields, Encoding)
    ids = [*encoding.mergeable_ranks.values(), *encoding.special_tokens.values()]
    if len(set(ids)) < len(ids):
        raise ValueError("two of its tokens have the same id")
    if any(bytes([byte]) not in encoding.mergeable_ranks for byte in range(256)):
        raise ValueError("some bytes have no token")
    if found := READ_DIFFERENTLY.search(encoding.pat_str):
        raise ValueError(f"its pattern has {found[0]!r}, which is not supported")
    return encoding


def merges_of(ranks: dict[bytes, int]) -> list[tuple[str, str]]:
    """tiktoken joins any two neighbours that spell a token, and the token of the lowest rank first."""
    return [
        (spelt(token[:cut]), spelt(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def spelt(token: bytes) -> str:
    return token.decode("latin-1").translate(CHARACTER_OF)
