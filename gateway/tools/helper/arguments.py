"""Turning command-line words into a tool's arguments, typed by its input schema. No I/O."""

import json
from collections.abc import Iterator

from gateway.tools.helper.connection import Json
from gateway.tools.helper.errors import UsageError
from gateway.tools.helper.output import suggest

_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "string": ("text", (str,)),
    "integer": ("a whole number", (int,)),
    "number": ("a number", (int, float)),
    "boolean": ("true or false", (bool,)),
    "array": ("a JSON array", (list,)),
    "object": ("a JSON object", (dict,)),
    "null": ("null", (type(None),)),
}
_MAX_SCHEMA_DEPTH = 8


def split_flags(words: list[str]) -> list[tuple[str, str]]:
    """`--field value` and `--field=value` as pairs. A value may itself start with dashes."""
    pairs = []
    rest = iter(words)
    for word in rest:
        flag, equals, inline = word.partition("=")
        if not flag.startswith("--"):
            raise UsageError(f"Expected --field value, not {word[:60]!r}. Quote a value that has spaces.")
        value = inline if equals else next(rest, None)
        if value is None:
            raise UsageError(f"{flag} needs a value.")
        pairs.append((flag[2:], value))
    return pairs


def parse_object(text: str) -> Json:
    try:
        arguments = _strict_json(text)
    except ValueError as error:
        raise UsageError(f"The arguments are not JSON: {error}. Put them in single quotes.") from None
    if not isinstance(arguments, dict):
        raise UsageError("""The arguments must be one JSON object, such as '{"field": "value"}'.""")
    return arguments


class Signature:
    """The fields of one tool."""

    def __init__(self, tool: Json) -> None:
        self._tool = tool
        self._schema = _mapping(tool.get("inputSchema"))
        self._fields = _mapping(self._schema.get("properties"))
        self._required = [name for name in _sequence(self._schema.get("required")) if isinstance(name, str)]

    def from_flags(self, pairs: list[tuple[str, str]]) -> Json:
        arguments: Json = {}
        for flag, text in pairs:
            name = flag if flag in self._fields else flag.replace("-", "_")
            if name not in self._fields:
                raise self._unknown(flag, "--")
            value = self._convert(name, self._fields[name], text)
            if name not in arguments:
                arguments[name] = value
            elif isinstance(value, list) and isinstance(arguments[name], list):
                arguments[name] += value
            else:
                raise UsageError(f"--{flag} is given twice, but takes one value.")
        return self._complete(arguments, "--")

    def from_object(self, arguments: Json) -> Json:
        for name in arguments:
            if name not in self._fields and self._schema.get("additionalProperties") is False:
                raise self._unknown(name, "")
        return self._complete(arguments, "")

    def describe(self) -> str:
        lines = [f"{self._tool['name']}: {self._tool.get('description') or ''}".rstrip(": ")]
        for name, field in self._fields.items():
            need = ", required" if name in self._required else ""
            kind = _expected(self._types(field)) or "any value"
            lines.append(f"  --{name} ({kind}{need}) {_mapping(field).get('description') or ''}".rstrip())
        return "\n".join(lines)

    def _complete(self, arguments: Json, dashes: str) -> Json:
        if missing := [dashes + name for name in self._required if name not in arguments]:
            raise UsageError(f"{self._tool['name']} needs {', '.join(missing)}.")
        return arguments

    def _unknown(self, name: str, dashes: str) -> UsageError:
        known = [dashes + field for field in self._fields]
        return UsageError(
            f"{self._tool['name']} has no field {dashes}{name}.{suggest(dashes + name, known)} "
            f"Its fields: {', '.join(known) or 'none'}."
        )

    def _convert(self, name: str, field: object, text: str, *, is_item: bool = False) -> object:
        types = self._types(field)
        # Where text is allowed, "null" and a quoted word are text too.
        wanted = [kind for kind in types if "string" not in types or kind not in ("string", "null")]
        try:
            value = _strict_json(text)
            if not types or any(type(value) in _TYPES[kind][1] for kind in wanted):
                return value
        except ValueError:
            pass
        if not types or "string" in types:
            return text
        # A list's items can be given one by one; a broken JSON array is a mistake, not an item.
        if "array" in types and not is_item and not text.lstrip().startswith("["):
            items = next((branch["items"] for branch in self._branches(field) if "items" in branch), None)
            return [self._convert(name, items, text, is_item=True)]
        raise UsageError(f"--{name} takes {_expected(types)}, not {text[:60]!r}.")

    def _types(self, field: object) -> list[str]:
        named = []
        for branch in self._branches(field):
            named += [branch.get("type"), *_sequence(branch.get("type"))]
            for choice in _sequence(branch.get("enum")):
                named += [kind for kind, (_, classes) in _TYPES.items() if type(choice) is classes[-1]]
        return [kind for kind in _TYPES if kind in named]

    def _branches(self, field: object, depth: int = 0) -> Iterator[Json]:
        """The field's schema and all that it points to, as generated schemas do for options and enums."""
        schema = _mapping(field)
        yield schema
        nested = [branch for key in ("anyOf", "oneOf", "allOf") for branch in _sequence(schema.get(key))]
        if isinstance(reference := schema.get("$ref"), str):
            target = self._schema
            for step in reference.split("/")[1:]:
                target = _mapping(target.get(step))
            nested.append(target)
        if depth < _MAX_SCHEMA_DEPTH:
            for branch in nested:
                yield from self._branches(branch, depth + 1)


def _expected(types: list[str]) -> str:
    return " or ".join(_TYPES[kind][0] for kind in types if kind != "null" or len(types) == 1)


def _strict_json(text: str) -> object:
    try:
        value = json.loads(text)
        # Python reads NaN and 1e999, which no server would read back.
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _sequence(value: object) -> list[object]:
    return value if isinstance(value, list) else []
