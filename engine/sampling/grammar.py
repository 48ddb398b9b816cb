"""Constrained decoding: compiles grammars with llguidance, and follows a reply through one."""

import re
import time
from collections.abc import Collection
from functools import cached_property

import numpy
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from engine.errors import BadGrammar
from engine.request import Grammar
from engine.sampling.grammar_trial import fault_in, new_matcher
from engine.text.tokenizer import Tokenizer, any_of

# An ordinary grammar takes a millisecond or two for a token, and more only now and then.
SECONDS_PER_TOKEN = 0.025
MOST_SAVED_SECONDS = 1.0


class GrammarVocabulary:
    """A vocabulary in the form that llguidance takes.

    Each request has end tokens of its own, so llguidance is given a made-up one, past the last real token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, visible_special_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        texts = [tokenizer.reply_bytes(token, visible_special_tokens) for token in range(size)] + [b""]
        self.tokens = [text or b"<%d>" % token for token, text in enumerate(texts)]
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self._byte_tokens = {text[0]: token for token, text in enumerate(texts) if len(text) == 1}
        self._markers = {texts[token].decode(): token for token in visible_special_tokens}
        self._any_marker = re.compile(f"({any_of(self._markers)})")

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, as the model would write it in mid-reply."""
        ids: list[int] = []
        for piece in self._any_marker.split(text.decode()):
            if piece in self._markers:
                ids.append(self._markers[piece])
            elif piece:
                ids += self._encode_exactly(piece)
        return ids

    def _encode_exactly(self, text: str) -> list[int]:
        ids = self._tokenizer.encode_continuation(text)
        # A special token is no way to spell a text, because the grammar would not allow it.
        if ids is not None and self._tokenizer.special.isdisjoint(ids):
            return ids
        return [self._byte_tokens.get(byte, self.eos_token_id) for byte in text.encode()]


class GrammarCompiler:
    """It may be used from any thread, and releases the GIL while it compiles."""

    def __init__(self, tokenizer: Tokenizer, size: int, visible_special_tokens: Collection[int]) -> None:
        """A grammar sees the visible special tokens as their text, and allows no other special token."""
        self._size = size
        self._vocabulary = GrammarVocabulary(tokenizer, size, visible_special_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary))

    def tokens_for(self, text: str) -> list[int]:
        return [token for token in self._vocabulary(text.encode()) if token < self._size]

    def compile(self, lark: str) -> Grammar:
        """Any part of `lark` that comes from a user must have passed `first_that_compile`."""
        matcher = new_matcher(self._tokenizer, lark)
        if fault := fault_in(matcher):
            raise BadGrammar(fault)
        if banned_by(matcher.compute_bitmask(), self._size).all():
            raise BadGrammar("the model has no token to begin it with")
        return Grammar(matcher, self._size, self.tokens_for)


def banned_by(bitmask: bytes, size: int) -> NDArray[numpy.bool_]:
    allowed_bits = numpy.frombuffer(bitmask, numpy.uint8)
    return numpy.unpackbits(~allowed_bits, count=size, bitorder="little").view(numpy.bool_)


class TimeAllowance:
    """The CPU time that one request's grammar may take on the engine's thread. Use it in a `with`.

    llguidance bounds a step's parser items and lexer states, but an ambiguous grammar can stay within those
    bounds and still take a second for every token.
    """

    def __init__(self) -> None:
        self._seconds_left = MOST_SAVED_SECONDS
        self._began = 0.0

    def add_token(self) -> None:
        self._seconds_left = min(self._seconds_left + SECONDS_PER_TOKEN, MOST_SAVED_SECONDS)

    def __enter__(self) -> None:
        if self._seconds_left < 0:
            raise BadGrammar("it takes too long for each token")
        self._began = time.thread_time()

    def __exit__(self, *_: object) -> None:
        self._seconds_left -= time.thread_time() - self._began


class GrammarState:
    """How far one reply has got through its grammar."""

    def __init__(self, grammar: Grammar, end_tokens: Collection[int]) -> None:
        self._grammar = grammar
        self._size = grammar.size
        self._end_tokens = [token for token in end_tokens if 0 <= token < grammar.size]

    @cached_property
    def _matcher(self) -> LLMatcher:
        """It is copied on first use, so that a choice takes no memory for it while it is queued."""
        return self._grammar.matcher.deep_copy()

    @property
    def is_complete(self) -> bool:
        """No token can follow."""
        return self._matcher.is_stopped()

    def banned_tokens(self, may_end: bool | None = None) -> NDArray[numpy.bool_]:
        """`may_end` overrules the grammar about the end tokens."""
        bitmask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        banned = banned_by(bitmask, self._size)
        banned[self._end_tokens] = not (self._matcher.is_accepting() if may_end is None else may_end)
        return banned

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def forced_tokens(self) -> list[int]:
        return [token for token in self._matcher.compute_ff_tokens() if token < self._size]

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise BadGrammar(self._matcher.get_error().partition("\n")[0])
