"""A rule's filter: an expression in the language of evalexpr 11.

The language never short-circuits, so a filter compiles to a flat list of steps for a stack. Neither
compiling nor running recurses, however long a chain of `||` is.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from gateway.gate.operations import (
    BINARY,
    FUNCTIONS,
    INT_MAX,
    UNARY,
    ExpressionError,
    Value,
    WrongType,
    type_name,
)

if TYPE_CHECKING:
    from lark import Lark, Token

__all__ = ["Expression", "ExpressionError", "compile_expression"]

MAX_BYTES = 4096
MAX_DEPTH = 64

_GRAMMAR = r"""
?start: tuple | start SEMICOLON tuple -> binary
?tuple: either | either ("," either)+ -> items
?either: both | either OR both -> binary
?both: comparison | both AND comparison -> binary
?comparison: sum | comparison COMPARE sum -> binary
?sum: product | sum (PLUS | MINUS) product -> binary
?product: signed | product TIMES signed -> binary
?signed: power | (MINUS | NOT) signed -> unary
?power: applied | power CARET exponent -> binary
?exponent: applied | (MINUS | NOT) exponent -> unary
?applied: atom | NAME applied -> call
?atom: NUMBER -> number | STRING -> string | NAME -> name | "(" start ")" -> group | "(" ")" -> empty

SEMICOLON: ";"
OR: "||"
AND: "&&"
COMPARE: /[=!<>]=|[<>]/
PLUS: "+"
MINUS: "-"
TIMES: /[*%]|\/(?![\/*])/
NOT: /!(?!=)/
CARET: "^"
NUMBER: /0x[0-9a-fA-F]+|([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
STRING: /"([^"\\]|\\["\\])*"/
NAME: /[A-Za-z_][\w:.]*/
%ignore /\s+|\/\/[^\n]*|\/\*[\s\S]*?\*\//
"""

# A filter is tried on these while it is compiled, which finds type errors before any event does.
_SAMPLES: dict[str, Value] = {
    "content": "x" * 1024,
    "author": "a" * 64,
    "channel_id": "c" * 36,
    "kind": 9,
    "timestamp": 1_700_000_000,
}
_CONSTANTS: dict[str, Value] = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}
_UNKNOWN: Any = object()


@dataclass(frozen=True, slots=True)
class _Step:
    """Replaces the top `arity` values of the stack with one. With none, `apply` is given the variables."""

    arity: int
    apply: Callable[..., Value]
    label: str = ""

    def run(self, *arguments: object) -> Value:
        try:
            return self.apply(*arguments)
        except ExpressionError as error:
            raise type(error)(f"`{self.label}` {error}.") from None


@dataclass(frozen=True)
class Expression:
    source: str
    _steps: tuple[_Step, ...] = field(compare=False, repr=False)

    def holds(self, variables: Mapping[str, str | int]) -> bool:
        """Raises ExpressionError if the filter fails on these values."""
        stack: list[Value] = []
        for step in self._steps:
            if step.arity:
                stack[-step.arity :] = [step.run(*stack[-step.arity :])]
            else:
                stack.append(step.apply(variables))
        return _as_boolean(stack[0])


def compile_expression(source: str) -> Expression:
    """Raises ExpressionError for bad syntax, an unknown name, or a type error that is certain."""
    from lark import UnexpectedInput  # Slow to import, and most agents have no filter.

    if len(source.encode()) > MAX_BYTES:
        raise ExpressionError(f"there are more than {MAX_BYTES} bytes. Split it over several rules.")
    try:
        node: Any = _parser().parse(source)
    except UnexpectedInput as error:
        at_end = getattr(getattr(error, "token", None), "type", "") == "$END"
        raise ExpressionError(_syntax_error_text(source, None if at_end else error.pos_in_stream)) from None
    if node.sample is not _UNKNOWN:
        _as_boolean(node.sample)
    return Expression(source, node.steps)


def _as_boolean(value: Value) -> bool:
    if not isinstance(value, bool):
        raise WrongType(f"the result is of type {type_name(value)}, but must be true or false.")
    return value


def _syntax_error_text(source: str, position: int | None) -> str:
    if position is None:
        return "the text ends too soon. Look for a missing ) or value."
    hint = {
        '"': ' Close the string, and escape only \\" and \\\\ in it.',
        "'": " Strings take double quotes.",
        "=": " Compare with ==.",
    }.get(source[position], "")
    return f"{source[position : position + 12]!r} at character {position + 1} is not expected.{hint}"


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_Compiler())


@dataclass(frozen=True)
class _Node:
    steps: tuple[_Step, ...]
    sample: Any
    """A value of the type that it always has, or _UNKNOWN."""
    depth: int = 0

    def nested(self) -> _Node:
        if self.depth >= MAX_DEPTH:
            raise ExpressionError(f"the nesting is more than {MAX_DEPTH} deep.")
        return _Node(self.steps, self.sample, self.depth + 1)


def _constant(value: Value) -> _Node:
    return _Node((_Step(0, lambda _: value),), value)


def _applied(apply: Callable[..., Value], label: str, *operands: _Node) -> _Node:
    step = _Step(len(operands), apply, label)
    samples = [operand.sample for operand in operands]
    try:
        sample = _UNKNOWN if any(sample is _UNKNOWN for sample in samples) else step.run(*samples)
    except WrongType:
        raise
    except ExpressionError:
        sample = _UNKNOWN  # Such as a division by zero, which a real event may not cause.
    steps = chain.from_iterable(operand.steps for operand in operands)
    return _Node((*steps, step), sample, max(operand.depth for operand in operands))


def _unknown(what: str, name: str, known: Mapping[str, object]) -> ExpressionError:
    close = get_close_matches(name, known, n=1)
    return ExpressionError(f"`{name}` is not a {what}." + (f" Did you mean `{close[0]}`?" if close else ""))


class _Compiler:
    """The parser calls the method that each rule of the grammar names, with the rule's parts."""

    def number(self, parts: list[Token]) -> _Node:
        text = parts[0]
        if not (text.isdigit() or text.startswith("0x")):
            return _constant(float(text))
        value = int(text, 10 if text.isdigit() else 16)
        return _constant(value if value <= INT_MAX else float(min(value, 2**1023)))

    def string(self, parts: list[Token]) -> _Node:
        return _constant(re.sub(r"\\(.)", r"\1", parts[0][1:-1]))

    def empty(self, _: list[Token]) -> _Node:
        return _constant(None)

    def name(self, parts: list[Token]) -> _Node:
        name = str(parts[0])
        if name in _CONSTANTS:
            return _constant(_CONSTANTS[name])
        if name not in _SAMPLES:
            raise _unknown("variable", name, _SAMPLES | _CONSTANTS)
        return _Node((_Step(0, lambda variables: variables[name]),), _SAMPLES[name])

    def group(self, parts: list[_Node]) -> _Node:
        return parts[0].nested()

    def items(self, parts: list[_Node]) -> _Node:
        return _applied(lambda *values: values, ",", *parts)

    def unary(self, parts: tuple[Token, _Node]) -> _Node:
        sign, operand = parts
        return _applied(UNARY[sign], str(sign), operand).nested()

    def binary(self, parts: tuple[_Node, Token, _Node]) -> _Node:
        left, sign, right = parts
        return _applied(BINARY[sign], str(sign), left, right)

    def call(self, parts: tuple[Token, _Node]) -> _Node:
        name, argument = str(parts[0]), parts[1]
        if name not in FUNCTIONS:
            raise _unknown("function", name, FUNCTIONS)
        node = _applied(FUNCTIONS[name], name, argument)
        # These return one of their arguments, and which one depends on the event.
        if name in ("if", "min", "max") and node.sample is not _UNKNOWN:
            types = {type(choice) for choice in argument.sample[name == "if" :]}
            if len(types) > 1 or tuple in types:
                return _Node(node.steps, _UNKNOWN, node.depth)
        return node
