"""The operators and functions of the filter language, with evalexpr's types and arithmetic."""

import math
import operator
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

Value: TypeAlias = "bool | int | float | str | tuple[Value, ...] | None"
Function: TypeAlias = Callable[[Value], Value]
Operator: TypeAlias = Callable[[Value, Value], Value]

INT_MAX = 2**63 - 1
_MAX_JOINED_LENGTH = 4 * 1024 * 1024
_TYPE_NAMES = {bool: "boolean", int: "int", float: "float", str: "string", tuple: "tuple"}
_NUMBER = (int, float)
_SCALAR = (str, int, float, bool)
# Unicode's White_Space, which unlike Python's leaves out U+001C to U+001F.
_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class ExpressionError(ValueError):
    """The message never quotes a variable's value, since `content` is somebody's text."""


class WrongType(ExpressionError):
    pass


def type_name(value: Value) -> str:
    return _TYPE_NAMES.get(type(value), "empty")


def _need(value: Value, *types: type) -> Any:
    # By exact type, since Python counts a boolean as an int.
    if type(value) not in types:
        raise WrongType(f"needs {' or '.join(_TYPE_NAMES[kind] for kind in types)}, not {type_name(value)}")
    return value


def _arguments(value: Value, *counts: int) -> tuple[Value, ...]:
    if not isinstance(value, tuple) or len(value) not in counts:
        raise WrongType(f"takes {' or '.join(map(str, counts))} arguments")
    return value


def _checked(number: int) -> int:
    if not -INT_MAX - 1 <= number <= INT_MAX:
        raise ExpressionError("overflows 64 bits")
    return number


def _equal(left: Value, right: Value) -> bool:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_equal, left, right))
    return type(left) is type(right) and left == right


def _ieee(function: Callable[..., float]) -> Callable[..., float]:
    """Python raises where floating point has a value: NaN outside the domain, infinity past the range."""

    def apply(*arguments: Value) -> float:
        numbers = [float(_need(argument, *_NUMBER)) for argument in arguments]
        try:
            return float(function(*numbers))
        except ValueError:
            return math.nan
        except OverflowError:
            return math.inf

    return apply


def _float_divide(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _int_divide(left: int, right: int) -> int:
    if right == 0:
        raise ExpressionError("divides by zero")
    return _checked(abs(left) // abs(right) * (-1 if (left < 0) != (right < 0) else 1))


def _arithmetic(on_ints: Callable[[int, int], int], on_floats: Callable[[float, float], float]) -> Operator:
    def apply(left: Value, right: Value) -> Value:
        if type(left) is int and type(right) is int:
            return _checked(on_ints(left, right))
        return _ieee(on_floats)(left, right)

    return apply


_subtract = _arithmetic(operator.sub, operator.sub)
_sum = _arithmetic(operator.add, operator.add)
_power = _ieee(lambda base, exponent: math.inf if base == 0 and exponent < 0 else math.pow(base, exponent))


def _add(left: Value, right: Value) -> Value:
    if not isinstance(left, str):
        return _sum(left, right)
    if len(left) + len(_need(right, str)) > _MAX_JOINED_LENGTH:
        raise ExpressionError("makes too long a string")
    return f"{left}{right}"


def _ordering(compare: Callable[[Any, Any], bool]) -> Operator:
    def apply(left: Value, right: Value) -> bool:
        if type(left) is type(right) and type(left) in (str, int):
            return compare(left, right)
        if isinstance(left, str):
            _need(right, str)
        return compare(float(_need(left, *_NUMBER)), float(_need(right, *_NUMBER)))

    return apply


UNARY: dict[str, Function] = {
    "!": lambda value: not _need(value, bool),
    "-": lambda value: -value if isinstance(value, float) else _subtract(0, value),
}
BINARY: dict[str, Operator] = {
    ";": lambda _, right: right,
    "||": lambda left, right: _need(left, bool) | _need(right, bool),
    "&&": lambda left, right: _need(left, bool) & _need(right, bool),
    "==": _equal,
    "!=": lambda left, right: not _equal(left, right),
    "<": _ordering(operator.lt),
    "<=": _ordering(operator.le),
    ">": _ordering(operator.gt),
    ">=": _ordering(operator.ge),
    "+": _add,
    "-": _subtract,
    "*": _arithmetic(operator.mul, operator.mul),
    "/": _arithmetic(_int_divide, _float_divide),
    "%": _arithmetic(lambda left, right: left - right * _int_divide(left, right), math.fmod),
    "^": _power,
}


def _of_one(function: Callable[[Any], Value], *types: type) -> Function:
    return lambda value: function(_need(value, *types))


def _of_two(function: Callable[[Any, Any], Value], *types: type) -> Function:
    return lambda value: function(*(_need(argument, *types) for argument in _arguments(value, 2)))


def _length(value: str | tuple[Value, ...]) -> int:
    return len(value.encode(errors="replace") if isinstance(value, str) else value)


def _choose(value: Value) -> Value:
    condition, if_true, if_false = _arguments(value, 3)
    return if_true if _need(condition, bool) else if_false


def _contains(value: Value) -> bool:
    items, wanted = _arguments(value, 2)
    _need(wanted, *_SCALAR)
    return any(_equal(item, wanted) for item in _need(items, tuple))


def _contains_any(items: tuple[Value, ...], wanted: tuple[Value, ...]) -> bool:
    return True in [_contains((items, one)) for one in wanted]


def _extreme(choose: Callable[..., Value]) -> Function:
    def apply(value: Value) -> Value:
        numbers = [_need(item, *_NUMBER) for item in _need(value, tuple)]
        # Of an int and a float that are equal, the float is returned.
        numbers.sort(key=lambda number: isinstance(number, int))
        return choose((number for number in numbers if not math.isnan(number)), default=math.nan)

    return apply


def _substring(value: Value) -> str:
    text, *bounds = _arguments(value, 2, 3)
    data: bytes = _need(text, str).encode(errors="replace")
    start, end, *_ = (*(_need(bound, int) for bound in bounds), len(data))
    if not 0 <= start <= end <= len(data):
        raise ExpressionError("reaches outside the string")
    try:
        return data[start:end].decode()
    except UnicodeDecodeError:
        raise ExpressionError("cuts a character in two") from None


def _show(value: Value) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float() if math.isfinite(value):
            return f"{Decimal(repr(value)).normalize():f}"
        case float():
            return "NaN" if math.isnan(value) else str(value)
        case tuple():
            return f"({', '.join(_show_item(item) for item in value)})"
        case _:
            return "()" if value is None else str(value)


def _show_item(value: Value) -> str:
    return f'"{value}"' if isinstance(value, str) else _show(value)


def _shifted(number: int, by: int) -> int:
    """Shift left, dropping what leaves the 64 bits."""
    return ((number << by % 64) + 2**63) % 2**64 - 2**63


def _logarithm(function: Callable[[float], float]) -> Callable[..., float]:
    return _ieee(lambda number: function(number) if number else -math.inf)


def _rounding(function: Callable[[float], int]) -> Callable[..., float]:
    return _ieee(lambda number: math.copysign(function(number), number) if math.isfinite(number) else number)


_ln = _logarithm(math.log)
_PLAIN_MATH = ("exp", "exp2", "sqrt", "cbrt", "cos", "acos", "cosh", "acosh", "sin", "asin", "asinh")

FUNCTIONS: dict[str, Function] = {
    "str_contains": _of_two(operator.contains, str),
    "str_starts_with": _of_two(str.startswith, str),
    "str_ends_with": _of_two(str.endswith, str),
    "str_len": _of_one(_length, str),
    "len": _of_one(_length, str, tuple),
    "contains": _contains,
    "contains_any": _of_two(_contains_any, tuple),
    "if": _choose,
    "min": _extreme(min),
    "max": _extreme(max),
    "typeof": type_name,
    "floor": _rounding(math.floor),
    "ceil": _rounding(math.ceil),
    "round": _rounding(lambda number: int(Decimal(number).to_integral_value("ROUND_HALF_UP"))),
    "str::to_lowercase": _of_one(str.lower, str),
    "str::to_uppercase": _of_one(str.upper, str),
    "str::trim": _of_one(lambda text: text.strip(_SPACE), str),
    "str::from": _show,
    "str::substring": _substring,
    "bitand": _of_two(operator.and_, int),
    "bitor": _of_two(operator.or_, int),
    "bitxor": _of_two(operator.xor, int),
    "bitnot": _of_one(operator.invert, int),
    "shl": _of_two(_shifted, int),
    "shr": _of_two(lambda number, by: number >> by % 64, int),
    **{f"math::{name}": _ieee(getattr(math, name)) for name in (*_PLAIN_MATH, "tan", "atan", "tanh")},
    "math::atanh": _ieee(lambda number: number * math.inf if abs(number) == 1 else math.atanh(number)),
    "math::sinh": _ieee(lambda number: number * math.inf if abs(number) > 711 else math.sinh(number)),
    "math::ln": _ln,
    "math::log2": _logarithm(math.log2),
    "math::log10": _logarithm(math.log10),
    "math::log": _of_two(lambda number, base: _float_divide(_ln(number), _ln(base)), *_NUMBER),
    "math::pow": _of_two(_power, *_NUMBER),
    "math::atan2": _of_two(_ieee(math.atan2), *_NUMBER),
    "math::hypot": _of_two(_ieee(math.hypot), *_NUMBER),
    "math::abs": _of_one(
        lambda number: abs(number) if type(number) is float else _checked(abs(number)), *_NUMBER
    ),
    "math::is_nan": _of_one(math.isnan, *_NUMBER),
    "math::is_finite": _of_one(math.isfinite, *_NUMBER),
    "math::is_infinite": _of_one(math.isinf, *_NUMBER),
    "math::is_normal": _of_one(lambda number: sys.float_info.min <= abs(number) < math.inf, *_NUMBER),
}
