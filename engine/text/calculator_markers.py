"""The tokens with which nanochat calls its calculator, and how a chat shows them.

A call is shown as `<<48/2=24.0>>`, or as `<<1/0=>>` if it has no result. That is how GSM8K, from which
nanochat learns its calls, writes them.
"""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from engine.text.tokenizer import Tokenizer

MARKERS = ("<|python_start|>", "<|python_end|>", "<|output_start|>", "<|output_end|>")
# A result is a number, and an expression is no statement, so that the shifts in a line of code stay text.
SHOWN_CALL = re.compile(r"<<([^<>=;\n]*)=(-?(?:\.?[0-9][-+0-9.,e]*|inf|nan))?>>")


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

    @staticmethod
    def restored_in(reply: str) -> str:
        """An earlier reply, with its calls between their markers again, as the model wrote them."""
        expression_start, expression_end, result_start, result_end = MARKERS

        def marked(call: re.Match[str]) -> str:
            expression, result = call.groups()
            text = expression_start + expression + expression_end
            return text + result_start + result + result_end if result else text

        return SHOWN_CALL.sub(marked, reply)


class CalculatorNotation:
    """Follows one reply. A marker that is out of place shows nothing, like any other special token."""

    def __init__(self, markers: CalculatorMarkers) -> None:
        self._markers = markers
        self._place: Literal["text", "expression", "after_expression", "result"] = "text"

    @staticmethod
    def of(tokenizer: Tokenizer, visible_special_tokens: Collection[int]) -> "CalculatorNotation | None":
        """None also for a request that wants the markers' own text."""
        markers = CalculatorMarkers.of(tokenizer)
        if markers is None or markers.expression_start in visible_special_tokens:
            return None
        return CalculatorNotation(markers)

    def end_expression(self, next_token: int | None) -> str:
        """The text of an expression's end marker, which is known only at the token after it."""
        if self._place != "after_expression":
            return ""
        has_result = next_token == self._markers.result_start
        self._place = "result" if has_result else "text"
        return "=" if has_result else "=>>"

    def text_of(self, token: int) -> str:
        """Call `end_expression` first."""
        if token == self._markers.expression_start:
            self._place = "expression"
            return "<<"
        if token == self._markers.expression_end and self._place == "expression":
            self._place = "after_expression"
        elif token == self._markers.result_end and self._place == "result":
            self._place = "text"
            return ">>"
        return ""
