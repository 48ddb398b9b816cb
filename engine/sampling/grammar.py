"""Grammars that a reply must follow, run by llguidance."""

import math
import re
from collections.abc import Collection

import numpy
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor

from engine.errors import BadGrammar, UnknownCharacter
from engine.sampling.grammar_trial import fault_in, new_matcher
from engine.text.tokenizer import Tokenizer, any_of


class Spelling:
    """A vocabulary as llguidance wants it. Its one end token is made up, since each request has its own."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, spoken: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, size
        texts = [
            b"" if i in tokenizer.special and i not in spoken else tokenizer.token_bytes(i)
            for i in range(size)
        ]
        self.tokens = [text or b"<%d>" % token for token, text in enumerate([*texts, b""])]
        self.special_token_ids = [token for token, text in enumerate([*texts, b""]) if not text]
        self._single_bytes = {text[0]: token for token, text in enumerate(texts) if len(text) == 1}
        self._markers = {texts[token].decode(): token for token in spoken}
        self._any_marker = re.compile(f"({any_of(self._markers)})")

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this, as the model would write it in mid-reply."""
        ids: list[int] = []
        for piece in filter(None, self._any_marker.split(text.decode())):
            ids += [self._markers[piece]] if piece in self._markers else self._plain(piece)
        return ids

    def _plain(self, text: str) -> list[int]:
        try:
            # A line break in front takes the padding that some tokenizers add.
            ids = self._tokenizer.encode_plain("\n" * self._tokenizer.pads_start + text)
        except UnknownCharacter:
            ids = []
        for skipped in range(3):
            if b"".join(self.tokens[token] for token in ids[skipped:]) == text.encode():
                return ids[skipped:]
        return [self._single_bytes.get(byte, self.eos_token_id) for byte in text.encode()]


class Grammar:
    """Compiled once, and copied for each reply."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self.matcher, self.size = matcher, size


class GrammarCompiler:
    """May be used from any thread, and lets others run while it compiles."""

    def __init__(self, tokenizer: Tokenizer, size: int, spoken: Collection[int]) -> None:
        """To a grammar, the `spoken` control tokens are their text. It allows no others."""
        self._spelling, self._size = Spelling(tokenizer, size, spoken), size
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._spelling))

    def tokens_for(self, text: str) -> list[int]:
        return [token for token in self._spelling(text.encode()) if token < self._size]

    def compile(self, lark: str) -> Grammar:
        """Whatever part of it comes from a user must have passed `first_that_compile`."""
        matcher = new_matcher(self._tokenizer, lark)
        if fault := fault_in(matcher):
            raise BadGrammar(fault)
        first = numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8)
        if not numpy.unpackbits(first, count=self._size, bitorder="little").any():
            raise BadGrammar("the model has no token to begin it with")
        return Grammar(matcher, self._size)


class Constraint:
    """Follows one reply through its grammar."""

    def __init__(self, grammar: Grammar, ends: Collection[int]) -> None:
        self._matcher, self._size = grammar.matcher.deep_copy(), grammar.size
        self._ends = [token for token in ends if 0 <= token < grammar.size]

    @property
    def complete(self) -> bool:
        """Nothing can follow."""
        return self._matcher.is_stopped()

    def restrict(self, logits: Tensor) -> None:
        mask = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
        self._check()
        banned = numpy.unpackbits(~mask, count=self._size, bitorder="little").view(bool)
        banned[self._ends] = not self._matcher.is_accepting()
        logits[: self._size].masked_fill_(torch.from_numpy(banned).to(logits.device), -math.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def certain_tokens(self) -> list[int]:
        return [token for token in self._matcher.compute_ff_tokens() if token < self._size]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise BadGrammar(self._matcher.get_error().partition("\n")[0])
