"""The tokens with which nanochat calls its calculator, and how a chat's reply shows them."""

from collections.abc import Collection
from typing import NamedTuple

from engine.text.tokenizer import Tokenizer

MARKERS = ("<|python_start|>", "<|python_end|>", "<|output_start|>", "<|output_end|>")


class CalculatorMarkers(NamedTuple):
    expression_start: int
    expression_end: int
    result_start: int
    result_end: int

    @staticmethod
    def of(tokenizer: Tokenizer) -> "CalculatorMarkers | None":
        if not all(tokenizer.added.get(marker) in tokenizer.special for marker in MARKERS):
            return None
        return CalculatorMarkers(*(tokenizer.added[marker] for marker in MARKERS))


class CalculatorNotation:
    """Shows a call as `<<48/2=24>>`, or with no result as `<<1/0=>>`.

    That is how GSM8K, from which nanochat learns its calls, writes them. The chat template reads it back.
    """

    def __init__(self, markers: CalculatorMarkers) -> None:
        self._markers = markers
        self._texts = {markers.expression_start: "<<", markers.expression_end: "=", markers.result_end: ">>"}
        self._awaits_result = False

    @staticmethod
    def of(tokenizer: Tokenizer, spoken: Collection[int]) -> "CalculatorNotation | None":
        """None also for a request that wants the markers' own text."""
        markers = CalculatorMarkers.of(tokenizer)
        if markers is None or markers.expression_start in spoken:
            return None
        return CalculatorNotation(markers)

    def text_at(self, token: int) -> str:
        """What the reply gains at this token, before the token's own text."""
        has_no_result = self._awaits_result and token != self._markers.result_start
        self._awaits_result = token == self._markers.expression_end
        closing = ">>" if has_no_result else ""
        return closing + self._texts.get(token, "")

    def text_at_end(self) -> str:
        return ">>" if self._awaits_result else ""
