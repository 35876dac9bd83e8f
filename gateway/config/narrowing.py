"""What counts of an edit that cannot be loaded: the access that it takes away, and nothing else."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gateway.config import parsers
from gateway.config.catalogue import SETTINGS
from gateway.config.load import agent_values
from gateway.config.report import Report
from gateway.config.rulefile import channel_ids
from gateway.config.settings import AgentSettings
from gateway.config.sources import Layer, Sources, Values, read_layers
from gateway.config.textfile import read_text
from gateway.gate.modes import RespondTo
from gateway.gate.rules import Rules
from gateway.nostr.attestation import tag_owner
from gateway.nostr.ids import ChannelId, Pubkey

_NARROW_TO_WIDE = (RespondTo.NOBODY, RespondTo.OWNER_ONLY, RespondTo.ALLOWLIST, RespondTo.ANYONE)
_KEY = re.compile(r"npub1\w{58}|[0-9a-f]{64}", re.IGNORECASE)
# It stands for the lines of a file that cannot be read. No file that was read holds it.
_UNREADABLE = "\0"


def narrowed(kept: AgentSettings, sources: Sources, agents_dir: Path | None) -> AgentSettings | None:
    """`kept` without the access that the files, as they are now, do not give. None if the agent's is gone."""
    report = Report()
    values = Values(read_layers(sources, report), report)
    if agents_dir:
        file = agents_dir / f"{kept.name}.env"
        if os.access(agents_dir, os.R_OK | os.X_OK) and not os.path.lexists(file):
            return None
        values = agent_values(values, file)

    files = values.env_files_in("channels_dir") if values["channels_dir"] else []
    layers = {file.stem: Layer.read(file, report) for file in files}
    named: dict[ChannelId, list[Layer]] = {}
    for layer in layers.values():
        for channel in _channels(Values([layer], report), kept):
            named.setdefault(channel, []).append(layer)
    edit, by_channel = _Edit(values), {}
    rules = edit.narrow_rules(kept)
    for channel in kept.by_channel.keys() | named.keys():
        own = replace(kept.for_channel(channel), by_channel={}, rules=rules)
        earlier = layers.get(own.channel_file.name) if own.channel_file else None
        # A file in which no channel can be made out is taken to be for those that it was for.
        is_garbled = earlier is not None and not _channels(Values([earlier], report), kept)
        edits = [
            edit.under(layer) for layer in named.get(channel, [earlier] if earlier and is_garbled else [])
        ]
        for each in edits or [edit]:
            own = each.narrow(own)
        by_channel[channel] = own
    return replace(edit.narrow(kept), by_channel=by_channel, rules=rules)


def _channels(values: Values, settings: AgentSettings) -> frozenset[ChannelId]:
    return channel_ids(values["channels"] or (), Report(), where="", any_name=settings.relay_kind == "plain")


class _Edit:
    """Settings of which some are bad, and of which some lines or files cannot be read."""

    def __init__(self, values: Values, lines: list[str] | None = None) -> None:
        self._values = values
        self._lines = _lines_of(*values.layers) if lines is None else lines
        """The files' text, in which a setting may stand that did not parse."""

    def under(self, layer: Layer) -> "_Edit":
        return _Edit(self._values.under(layer, Report()), [*_lines_of(layer), *self._lines])

    def narrow(self, old: AgentSettings) -> AgentSettings:
        values = self._values
        mode = values["respond_to"] if self._is_clear("respond_to") else old.respond_to
        listed, new_list = old.respond_to_allowlist, self._keys("respond_to_allowlist")
        if mode is RespondTo.ALLOWLIST and new_list is not None:
            listed = new_list if old.respond_to is RespondTo.ANYONE else listed & new_list
        approvers, admins = self._keys("approvers"), self._keys("admins")
        denied = old.denylist | (self._keys("denylist") or frozenset())
        keeps_team = not self._is_clear("team_channel") or values["team_channel"] == old.team_channel
        return replace(
            old,
            owner=old.owner if self._keeps_owner(old) else None,
            respond_to=min(mode, old.respond_to, key=_NARROW_TO_WIDE.index),
            respond_to_allowlist=listed,
            team_channel=old.team_channel if keeps_team else None,
            admins=(old.admins if admins is None else old.admins & admins) - denied,
            allowlist_dms=old.allowlist_dms
            and (values["allowlist_dms"] or not self._is_clear("allowlist_dms")),
            denylist=denied,
            approvers=old.approvers if approvers is None else old.approvers & approvers,
        )

    def narrow_rules(self, old: AgentSettings) -> Rules:
        heard = _channels(self._values, old)
        if not heard or self._values["subscribe"] == "config":
            return old.rules
        within = [heard if rule.channels is None else heard & rule.channels for rule in old.rules.rules]
        return Rules(
            tuple(replace(rule, channels=ids) for rule, ids in zip(old.rules.rules, within, strict=True))
        )

    def _keeps_owner(self, old: AgentSettings) -> bool:
        values = self._values
        attested = tag_owner(values["auth_tag"], old.keys.pubkey) if values["auth_tag"] else None
        if attested or (values["agent_owner"] and self._is_left_out("auth_tag")):
            return bool((attested or values["agent_owner"]) == old.owner)
        return not (self._is_left_out("auth_tag") and self._is_left_out("agent_owner"))

    def _is_clear(self, key: str) -> bool:
        """Whether the setting has a good value, or was left out so that its default counts."""
        return self._values.are_valid(key) and (self._values.is_set(key) or self._is_left_out(key))

    def _is_left_out(self, key: str) -> bool:
        # Without even a valid key, a file is missing or half written, and what it lacks says nothing.
        is_whole = self._values["private_key"] is not None and _UNREADABLE not in self._lines
        return is_whole and not self._values.is_set(key) and not self._lines_with(key)

    def _keys(self, key: str) -> frozenset[Pubkey] | None:
        """The public keys that can be made out in a list, however it is mistyped. None if there is no telling."""
        texts = [self._values.text(key)] if self._values.is_set(key) else self._lines_with(key)
        if not texts and not self._is_left_out(key):
            return None
        keys = set()
        for text in _KEY.findall(" ".join(texts)):
            with suppress(ValueError):
                keys.add(parsers.public_key(text))
        return frozenset(keys)

    def _lines_with(self, key: str) -> list[str]:
        """Those that name the setting and give it some text."""
        named = re.compile(rf"[^#]*\b{SETTINGS[key].variable}\b\W*\w").match
        return [line for line in self._lines if named(line)]


def _lines_of(*layers: Layer) -> list[str]:
    lines = []
    for file in filter(None, (layer.file for layer in layers)):
        try:
            lines += read_text(file).split("\n")
        except ValueError:
            lines.append(_UNREADABLE)
    return lines
