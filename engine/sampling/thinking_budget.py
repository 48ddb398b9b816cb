"""Ends a reply's block of reasoning when it has used its budget of tokens."""

import codecs

from engine.request import Request, Thinking
from engine.text.thinking import ThinkingSplitter
from engine.text.tokenizer import Tokenizer


class ThinkingBudget:
    """It follows the reply's text itself, so that the sampler never waits for the detokenizer."""

    def __init__(self, request: Request, thinking: Thinking, budget: int, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._tokens_left = budget
        self._closing = thinking.closing
        self._still_to_force: list[int] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = ThinkingSplitter(thinking)

    @staticmethod
    def of(request: Request, tokenizer: Tokenizer) -> "ThinkingBudget | None":
        if request.thinking is None or request.thinking.budget is None:
            return None
        return ThinkingBudget(request, request.thinking, request.thinking.budget, tokenizer)

    def advance(self, token: int) -> None:
        self._tokens_left -= 1
        del self._still_to_force[:1]
        self._splitter.push(self._utf8.decode(self._tokenizer.reply_bytes(token, self._request.spoken)))

    def forced_token(self) -> int | None:
        """The next token of the closing marker, if the block must close now."""
        if not self._splitter.thinking:
            return None
        # A grammar would reject a marker that cuts a UTF-8 character short.
        in_mid_character = bool(self._utf8.getstate()[0])
        may_close = not (self._request.grammar and in_mid_character)
        if self._tokens_left <= 0 and may_close and not self._still_to_force:
            self._still_to_force = list(self._closing)
        return self._still_to_force[0] if self._still_to_force else None
