"""A calculator for the policy. It evaluates only arithmetic, on numbers of bounded size."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

MAX_CHARACTERS, MAX_BITS = 300, 1000
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
SYNTAX = "use only numbers, parentheses and + - * / // % **"


def calculator(expression: str) -> str:
    """Evaluate arithmetic."""
    if len(expression) > MAX_CHARACTERS:
        return f"Error: use at most {MAX_CHARACTERS} characters."
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except ZeroDivisionError:
        return "Error: division by zero."
    except OverflowError:
        return "Error: a number is too large."
    except (SyntaxError, ValueError, TypeError):
        return f"Error: {SYNTAX}."
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Fraction:
    """Return the exact value, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            value = Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            first, second = _value(left), _value(right)
            if isinstance(operation, ast.Pow) and abs(second) > MAX_BITS:
                raise OverflowError
            value = Fraction(OPERATORS[type(operation)](first, second))
        case _:
            raise ValueError(SYNTAX)
    if max(abs(value.numerator), value.denominator).bit_length() > MAX_BITS:
        raise OverflowError
    return value
