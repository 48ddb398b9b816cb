"""A SentencePiece model, run by its own library."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial

from sentencepiece import SentencePieceProcessor

from engine.text.json_tokenizer import spell_sentencepiece
from engine.text.tokenizer import Tokenizer, any_of

# The library does not say which pieces are user-defined, but training never makes pieces like these.
MARKER = re.compile(r"<[^ ]*[^\W\d][^ ]*>|\[/?[A-Z_]+\]")


class SentencePieceTokenizer(Tokenizer):
    """Control tokens are put between separately encoded stretches of text, as training code does."""

    def __init__(self, inner: SentencePieceProcessor, extra: Mapping[str, int]) -> None:
        """`extra` holds control tokens that were added after the model was trained."""
        self._inner = inner
        self._extra = extra
        ids = range(inner.vocab_size())
        self._pieces = dict(enumerate(inner.id_to_piece(list(ids)))) | {extra[text]: text for text in extra}
        self.size = max(self._pieces) + 1
        self.unused_token_ids = [token for token in range(self.size) if token not in self._pieces]

        controls = {i for i in ids if inner.is_control(i) or inner.is_unknown(i)}
        controls.update(token for token in extra.values() if token not in ids)
        self._user_defined = {
            i for i in ids if MARKER.fullmatch(self._pieces[i]) and not inner.is_byte(i)
        } - controls
        self.added = {self._pieces[token]: token for token in controls | self._user_defined}
        self.special = frozenset(
            controls | {i for i in self._user_defined if self._pieces[i].startswith("<|")}
        )
        self._controls = re.compile(f"({any_of(self._pieces[token] for token in controls)})")
        self.pads_start = inner.encode_as_pieces("a")[0].startswith("▁")
        self.start = [inner.bos_id()] if inner.bos_id() >= 0 else []

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._controls.split(text)):
            ids += [self.added[part]] if index % 2 else self._inner.encode_as_ids(part)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        return self._encode_spelling(self._user_defined, text)

    def encoder_without(self, markers: Collection[str]) -> Callable[[str], list[int]]:
        spelt = {
            token for token in self._user_defined if token in self.special or self._pieces[token] in markers
        }
        return partial(self._encode_spelling, spelt)

    def _encode_spelling(self, spelt: set[int], text: str) -> list[int]:
        ids: list[int] = []
        for token in self._inner.encode_as_ids(text):
            ids += self._letters(self._pieces[token]) if token in spelt else [token]
        return ids

    def token_bytes(self, token: int) -> bytes:
        return spell_sentencepiece(self._pieces.get(token, ""))

    def without_added_from(self, size: int) -> Tokenizer:
        kept = {text: token for text, token in self._extra.items() if token < size}
        smaller = SentencePieceTokenizer(self._inner, kept)
        smaller.start = self.start
        return smaller

    def _letters(self, piece: str) -> list[int]:
        ids = []
        for letter in piece:
            known = not self._inner.is_unknown(self._inner.piece_to_id(letter))
            ids += self._inner.piece_to_id(
                [letter] if known else [f"<0x{byte:02X}>" for byte in letter.encode()]
            )
        return ids
