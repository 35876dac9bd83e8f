import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.tools.helper.arguments import Signature, parse_object, split_flags
from gateway.tools.helper.connection import Connection, unix_connection
from gateway.tools.helper.errors import UsageError

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "reply_to": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "limit": {"type": ["integer", "null"]},
        "ratio": {"type": "number"},
        "silent": {"type": "boolean"},
        "names": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
        "order": {"$ref": "#/$defs/Order"},
        "anything": {},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"Order": {"enum": ["1", "2"]}},
    "additionalProperties": False,
}


def parse(words, **schema):
    return Signature({"name": "send", "inputSchema": SCHEMA | schema}).from_flags(split_flags(words))


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("--reply-to 1234 --limit 5", {"reply_to": "1234", "limit": 5}),
        ("--reply_to null --limit null", {"reply_to": "null", "limit": None}),
        ("--ratio=0.5 --silent false", {"ratio": 0.5, "silent": False}),
        ('--names ["a","b"] --names 7', {"names": ["a", "b", "7"]}),
        ("--order 1 --text --help", {"order": "1", "text": "--help"}),
        ("--anything [1] --loop word", {"anything": [1], "loop": "word"}),
    ],
)
def test_values_are_typed_by_the_schema(line, arguments):
    assert parse(line.split()) == arguments


@given(st.text() | st.sampled_from(['"quoted"', "true", "1e5", "{}"]))
def test_text_is_never_reinterpreted(text):
    assert parse(["--text", text, f"--reply-to={text}"]) == {"text": text, "reply_to": text}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--limit true", "--limit takes a whole number"),
        ("--ratio NaN", "takes a number"),
        ("--ratio 1e999", "takes a number"),
        ("--silent yes", "takes true or false"),
        ("--names [a,b]", "takes a JSON array"),
        ("--text a --text b", "given twice"),
        ("--text two words", "Quote a value"),
        ("--text", "needs a value"),
        ("--limit 1", "send needs --text"),
    ],
)
def test_a_wrong_value_is_explained(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line.split(), required=["text"])


@pytest.mark.parametrize(
    ("text", "message"), [("[]", "one JSON object"), ("{a}", "not JSON"), ('{"txet": 1}', "mean text")]
)
def test_a_wrong_object_is_explained(text, message):
    with pytest.raises(UsageError, match=message):
        Signature({"name": "send", "inputSchema": SCHEMA}).from_object(parse_object(text))


@given(st.binary().filter(lambda name: not set(name) & set(b"/\0")))
def test_any_socket_path_survives_its_connection_json(name):
    path = b"/run/%41 " + name

    connection = Connection.parse(unix_connection(os.fsdecode(path), 7))

    assert (connection.socket_path, connection.peer_uid) == (path, 7)


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "http://localhost:80/mcp"},
        {"url": "https://127.0.0.1:80/mcp"},
        {"url": "http://127.0.0.1:80@example.invalid/"},
        {"url": "http://127.0.0.1:65536/"},
        {"url": "http://127.0.0.1:80/a\r\nb"},
        {"url": "unix://relative"},
        {"url": "unix:///a%00"},
        {"url": None},
        {"uid": True},
        {"headers": {}},
        {"headers": [{"name": "a", "value": "b\r\nc: d"}]},
    ],
)
def test_only_a_local_well_formed_connection_parses(fields):
    with pytest.raises(ValueError, match="must be"):
        Connection.parse(json.dumps({"url": "unix:///socket"} | fields))
