"""Evaluates what nanochat's calculator takes: arithmetic without powers, and counting in a string.

An expression is parsed and walked, never executed. No operation here makes a value much longer than the
text that it came from, so the limit on that text bounds the time and the memory too.
"""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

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
