"""Reading the form of an `elicitation/create` request into fields that a person can answer in chat."""

from dataclasses import replace

from gateway.acp.jsonrpc import Json, dig, objects, string
from gateway.model.question import Field, Option
from gateway.model.text import one_line

FIELD_LIMIT = 20
OPTION_LIMIT = 100
LABEL_LIMIT = 1000

# Claude and Codex follow each choice with a field for an answer in the person's own words.
_FREE_TEXT_SUFFIXES = ("_custom", "_note")
_CODEX_OTHER = "None of the above"


def read_fields(params: Json) -> tuple[Field, ...] | None:
    """None if it cannot be asked in chat: it is no form, is too large, or wants a secret."""
    schemas = dig(params, "requestedSchema", "properties") or {}
    if params.get("mode", "form") != "form" or not isinstance(schemas, dict) or len(schemas) > FIELD_LIMIT:
        return None
    required = dig(params, "requestedSchema", "required")
    fields = {
        name: _read_field(name, schema, isinstance(required, list) and name in required)
        for name, schema in schemas.items()
    }
    if any(map(_is_secret, schemas.values())) or any(
        len(each.options) > OPTION_LIMIT for each in fields.values()
    ):
        return None
    for name in [name for name, field in fields.items() if field.options]:
        for extra in (name + suffix for suffix in _FREE_TEXT_SUFFIXES):
            if (
                extra in fields
                and fields[extra].type == "string"
                and not (fields[extra].options or fields[extra].required)
            ):
                fields[name] = _with_free_text(fields[name], fields.pop(extra).name)
    return tuple(fields.values())


def read_qwen_fields(params: Json) -> tuple[Field, ...]:
    """Qwen puts its questions in a request for permission, and takes each answer under the question's number."""
    fields = []
    for number, asked in enumerate(objects(dig(params, "toolCall", "_meta", "qwenQuestions"))[:FIELD_LIMIT]):
        choices = [
            each | {"const": each.get("label")} for each in objects(asked.get("options"))[:OPTION_LIMIT]
        ]
        schema: Json = {"title": asked.get("header"), "description": asked.get("question"), "oneOf": choices}
        if asked.get("multiSelect"):
            schema |= {"type": "array", "items": {"anyOf": choices}}
        fields.append(_with_free_text(_read_field(str(number), schema, required=False), str(number)))
    return tuple(fields)


def _read_field(name: str, schema: object, required: bool) -> Field:
    # Claude puts the question in the description and a short heading in the title, and Codex the reverse.
    texts = {_line(dig(schema, key)) for key in ("title", "description")} - {""}
    label = ": ".join(sorted(texts, key=lambda text: (len(text), text))) or _line(name)
    kind = string(dig(schema, "type")) or "string"
    return Field(
        name, label, kind, _read_options(dig(schema, "items") if kind == "array" else schema), required
    )


def _read_options(schema: object) -> tuple[Option, ...]:
    entries = objects(dig(schema, "oneOf") or dig(schema, "anyOf"))
    if isinstance(values := dig(schema, "enum"), list):
        entries = [{"const": value} for value in values]
    return tuple(
        Option(
            entry["const"],
            _line(entry.get("title")) or _line(entry["const"]),
            _line(entry.get("description")),
        )
        for entry in entries
        if isinstance(entry.get("const"), str)
    )


def _with_free_text(field: Field, name: str) -> Field:
    options = tuple(option for option in field.options if option.value != _CODEX_OTHER)
    other = _CODEX_OTHER if options != field.options else None
    return replace(field, options=options, free_text_name=name, free_text_option=other)


def _is_secret(schema: object) -> bool:
    flags = (dig(schema, "_meta", "codex", "isSecret"), dig(schema, "writeOnly"))
    return any(flags) or dig(schema, "format") == "password"


def _line(value: object) -> str:
    return one_line(string(value) or "", LABEL_LIMIT)
