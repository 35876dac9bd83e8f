"""Channel files: env files that each override an agent's settings for the channels that they name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gateway.config import parsers
from gateway.config.catalogue import BY_VARIABLE, SETTINGS
from gateway.config.names import is_meant_as_setting, warn_of_unknown
from gateway.config.report import Report
from gateway.config.settings import AgentSettings, ChannelFile
from gateway.config.sources import Layer, Values
from gateway.nostr.ids import ChannelId

MAX_FILES = 1000
_CHANNELS = SETTINGS["channels"].variable


def with_channel_files(
    agent: AgentSettings, values: Values, resolve: Callable[[Values], AgentSettings]
) -> AgentSettings:
    """`resolve` is what made `agent` from `values`. Problems go to `values.report`."""
    paths = values.env_files_in("channels_dir") if agent.channels_dir else []
    if len(paths) > MAX_FILES:
        values.problem(
            "channels_dir",
            f"it holds {len(paths):,} env files, and the most is {MAX_FILES:,}. One file can name many channels.",
        )
        return agent
    secret_files = tuple(sorted({*agent.secret_files, *paths}))
    by_channel: dict[ChannelId, AgentSettings] = {}
    named_at: dict[ChannelId, str] = {}
    for path in paths:
        report = Report()
        layer = Layer.read(path, report)
        channels = _channels(layer, agent, named_at, report)
        own = replace(_resolved(layer, channels, values, resolve, report), secret_files=secret_files)
        by_channel |= dict.fromkeys(channels, own)
        for problem in report.problems:
            values.report.problem(problem)
        for warning in report.warnings:
            if warning not in values.report.warnings:
                values.report.warn(f"The channel file {path.stem}: {warning}")
    return replace(agent, by_channel=by_channel, secret_files=secret_files)


def _channels(
    layer: Layer, agent: AgentSettings, named_at: dict[ChannelId, str], report: Report
) -> frozenset[ChannelId]:
    """Those that the file names. `named_at` says where each channel was first named, and is added to."""
    values, channels = Values([layer], report), set()
    if not values["channels"] and not report.problems:
        report.problem(
            f"{layer.file}, line 1: it names no channel. Add {_CHANNELS}, with the UUIDs that "
            "`buzz-gateway doctor` lists."
        )
    origin = values.origin("channels")
    for text in values["channels"] or ():
        try:
            channel = ChannelId(text.lower() if agent.relay_kind == "plain" else parsers.channel_uuid(text))
        except ValueError as error:
            values.problem("channels", str(error))
            continue
        if (first := named_at.setdefault(channel, origin)) != origin:
            values.problem("channels", f"{channel} is also named by {first}. Keep it in one file.")
            continue
        channels.add(channel)
        if agent.rules.interest(channel) is None:
            report.warn(f"the agent's own settings do not let it hear {channel}.")
    return frozenset(channels)


def _resolved(
    layer: Layer,
    channels: frozenset[ChannelId],
    agent_values: Values,
    resolve: Callable[[Values], AgentSettings],
    report: Report,
) -> AgentSettings:
    assert layer.file
    warn_of_unknown(layer.entries, report)
    entries = {name: entry for name, entry in layer.entries.items() if name != _CHANNELS}
    for name in [name for name in entries if name in BY_VARIABLE and not BY_VARIABLE[name].per_channel]:
        report.problem(
            f"{entries.pop(name).origin}: this cannot differ between channels. Set it in the agent's own file."
        )
    values = agent_values.under(Layer(entries, layer.file), report)
    keys = frozenset(key for key, setting in SETTINGS.items() if setting.per_channel and not values.rank(key))
    settings = resolve(values)
    for key in {"respond_to_allowlist", "team_channel"} - keys:
        # The agent's own is of use in its other channels, whatever the mode is here.
        report.warnings = [text for text in report.warnings if SETTINGS[key].variable not in text]
    for name in entries.keys() - settings.mcp_variables.keys():
        if not is_meant_as_setting(name):
            report.warn(f"{name} is ignored. Only the MCP file can use it, as ${{{name}}}.")
    workspace: Path = values["workspace"] if "workspace" in keys else settings.workspace
    return replace(settings, workspace=workspace, channel_file=ChannelFile(layer.file.stem, channels, keys))
