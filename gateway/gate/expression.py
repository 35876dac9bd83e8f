"""A rule's filter: an expression in the language of evalexpr 11."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


class ExpressionError(ValueError):
    """The message never quotes a variable's value, since `content` is somebody's text."""


@dataclass(frozen=True)
class Expression:
    source: str
    holds: Callable[[Mapping[str, str | int]], bool] = field(compare=False, repr=False)
