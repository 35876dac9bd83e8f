"""Env files, as written for Docker, Compose, systemd or a shell."""

import io
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from gateway.config.report import Report
from gateway.config.textfile import read_text

_is_name = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*").fullmatch
_is_upper_case_name = re.compile(r"[A-Z_][A-Z0-9_]*").fullmatch
# systemd's comments, and the lines that make a shell export everything.
_is_filler = re.compile(r";.*|set\s+[-+][a-z]+(\s+[a-z]+)?(\s+#.*)?").fullmatch
_has_swallowed_setting = re.compile(r"\n\s*(export\s+)?BUZZ_\w+=").search
_has_hash_word = re.compile(r"[^=]*=\s*[^\s\"'#][^#]*\s#[^\s#]").match
_has_reference = re.compile(r"\$\{\w+|\$\(|^\$[A-Z_]+\b|:\$[A-Z_]+\b").search
_is_unportable = re.compile(r"""[\x00-\x1f\x7f$\\]|\s#|^["'\s]|\s$""").search


@dataclass(frozen=True)
class Entry:
    value: str
    origin: str
    """How a message names it, such as `BUZZ_ACP_AGENTS (agent.env, line 3)`."""
    cut_at_hash: bool = False
    """Whether a ` #word` was dropped as a comment, which Docker and systemd would have kept."""


def read_env_file(path: Path, report: Report) -> dict[str, Entry]:
    """Lines that do not parse are reported by number. Their text may be a secret, so it is never quoted."""
    try:
        text = read_text(path)
    except ValueError as error:
        report.problem(str(error))
        return {}
    entries = {}
    for binding in parse_stream(io.StringIO(text)):
        original = binding.original.string
        statement = original.strip()
        if _is_filler(statement):
            continue
        line = binding.original.line + original[: len(original) - len(original.lstrip())].count("\n")
        place = f"{path}, line {line}"
        if fault := _fault(binding):
            report.problem(f"{place}: {fault}")
        elif binding.key and binding.value is not None:
            origin = f"{binding.key} ({place})"
            entries[binding.key] = Entry(binding.value, origin, bool(_has_hash_word(statement)))
            if _has_reference(binding.value):
                report.warn(f"{binding.key} holds a $ reference, which is not expanded. Write the value out.")
    return entries


def _fault(binding: Binding) -> str | None:
    if binding.error:
        return "this is not NAME=value. Look for an unclosed quote, or start a comment with #."
    if binding.key is None:
        return None
    # Docker reads a bare NAME as "take it from the environment", and a shell has `export NAME`.
    if not (_is_upper_case_name if binding.value is None else _is_name)(binding.key):
        return "this is not NAME=value. Start a comment with #."
    if _has_swallowed_setting(binding.value or ""):
        return "a quote opens here and runs over the settings below. Close it."
    if binding.original.string.rstrip().endswith("\\") and (binding.value or "").endswith("\\"):
        return "a line cannot be continued with \\. Join the lines, or put the value in quotes."
    return None


def unquote(value: str) -> str:
    """Remove the pair of outer quotes that `docker run --env-file` leaves on a value."""
    value = value.strip()
    if len(value) < 2 or value[0] not in "\"'" or value[-1] != value[0]:
        return value
    first, *others = parse_stream(io.StringIO(f"NAME={value}"))
    return value if others or first.value is None else first.value.strip()


def format_env_file(variables: Mapping[str, str], *, comment: str = "") -> str:
    """Lines that Docker, Compose and systemd all read alike. Raises ValueError for a value that has none."""
    lines = [f"# {line}" for line in comment.splitlines()]
    for name, value in variables.items():
        # Docker keeps quotes and the others remove them, so only a bare value is portable.
        if _is_unportable(value):
            raise ValueError(
                f"{name} cannot go in an env file: remove any line break, $, \\, ' #', "
                "opening quote or outer space from it."
            )
        lines.append(f"{name}={value}")
    return "".join(f"{line}\n" for line in lines)


def format_exports(variables: Mapping[str, str]) -> str:
    """Lines for a file that a shell reads. Raises ValueError as `format_env_file` does."""
    format_env_file(variables)
    lines = []
    for name, value in variables.items():
        # A shell would need several quoted pieces for this value, which `read_env_file` cannot read back.
        if "'" in value and not set('"`').isdisjoint(value):
            raise ValueError(f"{name} cannot go in a shell's env file: remove the ' from it.")
        quote = '"' if "'" in value else "'"
        lines.append(f"export {name}={quote}{value}{quote}\n")
    return "".join(lines)


def write_env_file(path: Path, variables: Mapping[str, str], *, comment: str = "") -> None:
    write_private_file(path, format_env_file(variables, comment=comment))


def write_private_file(path: Path, text: str, *, overwrite: bool = False) -> None:
    """Write a file that only its owner can read, whole or not at all.

    Raises FileExistsError unless `overwrite`, since the old file may hold the only copy of a key.
    """
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        if overwrite:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)
