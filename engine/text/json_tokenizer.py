"""A `tokenizer.json`, run by the `tokenizers` library."""

import json
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from typing import Any

import tokenizers

from engine.errors import LoadError
from engine.text.tokenizer import PairFrame, Tokenizer


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves and the others as U+0100 onwards."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_OF = byte_alphabet()
# The library takes hundreds of times a text's size in memory, so large texts take turns.
LARGE_TEXT_CHARACTERS = 1 << 17
LARGE_TEXT_LOCK = threading.Lock()


def spell_bytes(piece: str) -> bytes:
    try:
        return bytes(map(BYTE_OF.__getitem__, piece))
    except KeyError:  # an added token, which is written as it is
        return piece.encode()


def spell_sentencepiece(piece: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def spell_wordpiece(continuation_prefix: str, piece: str) -> bytes:
    if piece.startswith(continuation_prefix):
        return piece.removeprefix(continuation_prefix).encode()
    return f" {piece}".encode()


class JsonTokenizer(Tokenizer):
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._plain = without_added(inner)

        ids = set(inner.get_vocab().values())
        self.size = max(ids) + 1
        self.unused_token_ids = [token for token in range(self.size) if token not in ids]
        added = inner.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)
        self._spell, self.pads_start = spelling(inner)
        framed = inner.encode("a")
        self.start = framed.ids[: len(list(takewhile(bool, framed.special_tokens_mask)))]
        self.end = markers_after(framed, 0)
        self.pair_frame = pair_frame(inner.encode("a", "a"))
        self._spelt: dict[int, bytes] = {}

    def encode(self, text: str) -> list[int]:
        return ids_of(self._inner, text)

    def encode_plain(self, text: str) -> list[int]:
        return self._with_markers_spelt(ids_of(self._plain, text), text)

    def encoder_without(self, markers: Collection[str]) -> Callable[[str], list[int]]:
        added = self._inner.get_added_tokens_decoder().values()
        kept = [token for token in added if not token.special and token.content not in markers]
        narrower = without_added(self._inner)
        narrower.add_tokens(kept)
        # The library numbers added tokens in the order that it gets them.
        true_ids = {narrower.token_to_id(token.content): self.added[token.content] for token in kept}

        def encode(text: str) -> list[int]:
            return self._with_markers_spelt(
                [true_ids.get(each, each) for each in ids_of(narrower, text)], text
            )

        return encode

    def _with_markers_spelt(self, tokens: list[int], text: str) -> list[int]:
        ids = []
        for token in tokens:
            marker = self._inner.id_to_token(token) if token in self.special else None
            if marker and marker in text:
                # Some vocabularies hold markers among their ordinary pieces, so it is spelt letter by letter.
                ids += [piece for character in marker for piece in self._pieces(character)]
            else:
                ids.append(token)
        return ids

    def token_bytes(self, token: int) -> bytes:
        if token not in self._spelt:
            piece = self._inner.id_to_token(token) or ""
            self._spelt[token] = piece.encode() if token in self.special else self._spell(piece)
        return self._spelt[token]

    def without_added_from(self, size: int) -> Tokenizer:
        added = sorted(self._inner.get_added_tokens_decoder().items())
        model = self._inner.model
        # Some files list their added tokens among the model's pieces as well.
        if listed := [
            token.content for number, token in added if number >= size and model.id_to_token(number)
        ]:
            model = without_pieces(self._inner, listed)
        inner = without_added(self._inner)
        inner.model = model
        inner.decoder = self._inner.decoder
        inner.add_tokens([token for number, token in added if number < size])
        smaller = JsonTokenizer(inner)
        smaller.start, smaller.end, smaller.pair_frame = self.start, self.end, self.pair_frame
        return smaller

    def _pieces(self, text: str) -> list[int]:
        return [token.id for token in self._inner.model.tokenize(text)]


def without_added(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The same model without the added tokens, which is what makes markers plain text."""
    plain = tokenizers.Tokenizer(tokenizer.model)
    plain.normalizer, plain.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    return plain


def markers_after(framed: tokenizers.Encoding, text: int) -> list[int]:
    """The markers between one text of an encoding and the next, or its end."""
    own = [position for position, each in enumerate(framed.sequence_ids) if each == text]
    after = range(own[-1] + 1, len(framed.ids)) if own else ()
    return [framed.ids[position] for position in takewhile(framed.special_tokens_mask.__getitem__, after)]


def pair_frame(framed: tokenizers.Encoding) -> PairFrame:
    if 1 not in framed.sequence_ids:
        return PairFrame()
    start = framed.ids[: framed.sequence_ids.index(0)]
    first_end = len(start) + framed.sequence_ids.count(0)
    second_segment = framed.type_ids.index(1) - first_end if 1 in framed.type_ids else None
    return PairFrame(start, markers_after(framed, 0), markers_after(framed, 1), second_segment)


def without_pieces(tokenizer: tokenizers.Tokenizer, pieces: list[str]) -> Any:
    """The tokenizer's model without these pieces, or unchanged if it cannot do without them."""
    described = json.loads(tokenizer.to_str())
    try:
        for piece in pieces:
            del described["model"]["vocab"][piece]
        return tokenizers.Tokenizer.from_str(json.dumps(described)).model
    except Exception:  # the library raises nothing narrower
        return tokenizer.model


def ids_of(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    with LARGE_TEXT_LOCK if len(text) > LARGE_TEXT_CHARACTERS else nullcontext():
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def spelling(tokenizer: tokenizers.Tokenizer) -> tuple[Callable[[str], bytes], bool]:
    """How pieces become bytes, and whether encoding puts a space before a text."""
    steps = decoder_steps(tokenizer)
    if "ByteLevel" in steps:
        return spell_bytes, False
    if "Metaspace" in steps:
        return spell_sentencepiece, steps["Metaspace"].get("prepend_scheme") != "never"
    if steps.keys() <= {"Replace", "ByteFallback", "Fuse", "Strip"}:
        spell = spell_sentencepiece if "Replace" in steps else str.encode
        return spell, "Strip" in steps
    if "Join" in steps:  # with no decoder, the library puts spaces between tokens
        return lambda piece: f" {piece}".encode(), True
    if "WordPiece" in steps:
        return partial(spell_wordpiece, steps["WordPiece"]["prefix"]), True
    raise LoadError(f"The tokenizer's decoder ({', '.join(steps)}) is not supported. Use a byte-level one.")


def decoder_steps(tokenizer: tokenizers.Tokenizer) -> dict[str, dict[str, Any]]:
    described = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": "Join"}
    return {step["type"]: step for step in flatten(described)}


def flatten(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        yield decoder
    for step in decoder.get("decoders", ()):
        yield from flatten(step)
