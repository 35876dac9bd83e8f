"""The TOML file of subscription rules."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from uuid import UUID

from gateway.config.report import Report, quoted, suggestion
from gateway.config.textfile import read_text
from gateway.gate.expression import Expression, ExpressionError, compile_expression
from gateway.gate.rules import Rule, Rules
from gateway.nostr.ids import ChannelId
from gateway.nostr.kinds import can_start_turn

MAX_RULES = 100
_KEYS = ("name", "channels", "kinds", "require_mention", "filter", "prompt_tag")
_is_rule_header = re.compile(r"""\s*\[\[\s*["']?rules["']?\s*\]\]""").match


def channel_ids(texts: Iterable[str], report: Report, *, where: str, any_name: bool) -> frozenset[ChannelId]:
    """Ids as the relay spells them. `any_name` is for plain relays, whose channels need not be UUIDs."""
    ids = set()
    for text in texts:
        try:
            ids.add(ChannelId(text.strip().lower() if any_name else str(UUID(text.strip().lower()))))
        except ValueError:
            report.warn(
                f"{where}: {quoted(text)} is not a channel's UUID, and is skipped. "
                "On a plain relay, set BUZZ_GATEWAY_RELAY_KIND=plain."
            )
    return frozenset(ids)


def event_kinds(numbers: Iterable[int], report: Report, *, where: str) -> frozenset[int]:
    kinds = frozenset(numbers)
    if idle := ", ".join(str(kind) for kind in sorted(kinds) if not can_start_turn(kind)):
        report.warn(f"{where}: reactions, deletions and ephemeral events never start a turn. Remove {idle}.")
    return kinds


def read_rules(path: Path, report: Report, *, any_channel_name: bool) -> Rules:
    """Each bad rule is reported, and left out. Raises ValueError if the file as a whole is unusable."""
    text = read_text(path)
    tables = _rule_tables(path, text, report)
    lines = [number for number, line in enumerate(text.split("\n"), start=1) if _is_rule_header(line)]
    rules: dict[str, Rule] = {}
    for index, table in enumerate(tables):
        place = f"line {lines[index]}" if len(lines) == len(tables) else f"rule {index + 1}"
        try:
            rule = _rule(table, report, any_channel_name)
            if rules.setdefault(rule.name, rule) is not rule:
                raise ValueError(f"an earlier rule is named {quoted(rule.name)} too. Rename one.")
        except ValueError as error:
            report.problem(f"{path}, {place}: {error}")
    return Rules(tuple(rules.values()))


def _rule_tables(path: Path, text: str, report: Report) -> list[dict[str, Any]]:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " It holds no-break spaces; make them plain ones." if "\xa0" in text else ""
        raise ValueError(f"{path} is not valid TOML: {error}.{hint}") from None
    tables = document.pop("rules", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError(f"{path}: start each rule with [[rules]], in double brackets.")
    if len(tables) > MAX_RULES:
        raise ValueError(f"{path} has {len(tables)} rules. The most is {MAX_RULES}.")
    if document and not tables:
        raise ValueError(
            f"{path} has {quoted(next(iter(document)))} but no rule. "
            "Write each rule as a [[rules]] table with a name and channels."
        )
    for key in document:
        report.warn(f"The rule file's {quoted(key)} is ignored: only [[rules]] tables are read.")
    if not tables:
        report.warn("The rule file has no rules, so the agent hears nothing.")
    return tables


def _rule(table: dict[str, Any], report: Report, any_channel_name: bool) -> Rule:
    name = table.get("name")
    if not isinstance(name, str) or not name.strip():
        raise ValueError('this rule needs a name, such as name = "mentions".')
    where = f"Rule {quoted(name)}"
    for key in table.keys() - _KEYS:
        report.warn(f"{where}: {quoted(key)} is not a key, and is ignored.{suggestion(key.lower(), _KEYS)}")

    channels, kinds = table.get("channels"), table.get("kinds", [])
    require_mention, prompt_tag = table.get("require_mention", False), table.get("prompt_tag", name)
    if channels != "all" and not _is_list_of(str, channels):
        raise ValueError('this rule\'s channels must be "all" or a list of UUIDs in quotes.')
    if not _is_list_of(int, kinds) or not all(0 <= kind < 2**32 for kind in kinds):
        raise ValueError("this rule's kinds must be a list of numbers, such as [9].")
    if not isinstance(require_mention, bool):
        raise ValueError("this rule's require_mention must be true or false, without quotes.")
    if not isinstance(prompt_tag, str):
        raise ValueError("this rule's prompt_tag must be text in quotes.")
    listed = isinstance(channels, list)
    return Rule(
        name=name,
        prompt_tag=prompt_tag or name,
        channels=channel_ids(table["channels"], report, where=where, any_name=any_channel_name)
        if listed
        else None,
        kinds=event_kinds(kinds, report, where=where) or None,
        require_mention=require_mention,
        filter=_filter(table.get("filter")),
    )


def _filter(source: object) -> Expression | None:
    if source is None:
        return None
    if not isinstance(source, str):
        raise ValueError("this rule's filter must be text in quotes.")
    try:
        return compile_expression(source)
    except ExpressionError as error:
        raise ValueError(f"in this rule's filter, {error}") from None


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
