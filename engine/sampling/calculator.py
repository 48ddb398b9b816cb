"""Follows a reply's calls to nanochat's calculator, and forces each result into the reply."""

from collections import deque

from engine.model import Model
from engine.request import Request
from engine.sampling.expressions import MAX_CHARACTERS, calculate
from engine.text.calculator_markers import CalculatorMarkers
from engine.text.tokenizer import Tokenizer


class Calculator:
    """It depends on the reply's tokens alone, so drafts, preemption and batching cannot change it."""

    def __init__(self, markers: CalculatorMarkers, tokenizer: Tokenizer) -> None:
        self.forced: deque[int] = deque()  # the reply's next tokens
        self._markers = markers
        self._tokenizer = tokenizer
        self._expression: bytes | None = None  # None outside a call

    @staticmethod
    def of(request: Request, model: Model) -> "Calculator | None":
        """A grammar bans the markers, and would reject a result."""
        if model.calculator is None or request.grammar:
            return None
        return Calculator(model.calculator, model.tokenizer)

    def advance(self, token: int) -> None:
        if self.forced:
            self.forced.popleft()
        elif token == self._markers.expression_start:
            self._expression = b""
        elif self._expression is None:
            return
        elif token == self._markers.expression_end:
            self._force_result(self._expression.decode(errors="replace"))
            self._expression = None
        elif len(self._expression) <= MAX_CHARACTERS:
            self._expression += self._tokenizer.token_bytes(token)

    def _force_result(self, expression: str) -> None:
        """As in nanochat, the model goes on by itself after an expression that has no result."""
        result = calculate(expression)
        if result is not None:
            tokens = self._tokenizer.encode_plain(result)
            self.forced.extend([self._markers.result_start, *tokens, self._markers.result_end])
