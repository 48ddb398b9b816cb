"""Follows a reply's calls to nanochat's calculator, and forces each result into the reply.

It takes arithmetic without powers, and counting in a string. An expression is parsed and walked, never
executed. No operation makes a value much longer than its text, so the limit on that text bounds the time and
the memory too.
"""

import ast
import operator
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from engine.model import Model
from engine.request import Request
from engine.text.calculator_markers import CalculatorMarkers
from engine.text.tokenizer import Tokenizer

# It also keeps the deepest tree within the recursion limit of `value_of`.
MAX_CHARACTERS = 500
ARITHMETIC = re.compile(r"[0-9*+\-/.() ]+")
COUNTING = re.compile(r"[A-Za-z0-9'\"()._ ]+")

SIGNS: dict[type[ast.unaryop], Callable[[Any], Any]] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
STRING_METHODS = frozenset(
    {
        "count",
        "lower",
        "upper",
        "casefold",
        "title",
        "capitalize",
        "swapcase",
        "strip",
        "lstrip",
        "rstrip",
        "split",
    }
)


def calculate(expression: str) -> str | None:
    """The result as Python prints it. None if the expression is not allowed, or gives no number."""
    if len(expression) > MAX_CHARACTERS:
        return None
    text = expression.replace(",", "").strip(" ")  # commas separate thousands
    # Neither kind has the other's characters, so a string is never multiplied.
    is_counting = ".count(" in text and COUNTING.fullmatch(text)
    if not is_counting and not ARITHMETIC.fullmatch(text):
        return None
    try:
        value = value_of(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, AttributeError):
        return None
    except (MemoryError, RecursionError):  # how Python's parser refuses deep nesting
        return None
    return str(value) if isinstance(value, int | float) else None


def value_of(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in SIGNS:
            return SIGNS[type(sign)](value_of(operand))
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in OPERATORS:
            return OPERATORS[type(operation)](value_of(left), value_of(right))
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=arguments) if name in STRING_METHODS:
            return getattr(value_of(owner), name)(*map(value_of, arguments))
    raise ValueError("the calculator has no such operation")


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
