"""The env file that `enroll` leaves: what goes in it, without disturbing what is there."""

import io
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from dotenv.parser import parse_stream

from gateway.config import parsers
from gateway.config.catalogue import BY_VARIABLE, SETTINGS
from gateway.config.envfile import format_env_file, format_exports, write_private_file
from gateway.config.load import Configuration, load_alone
from gateway.config.report import ConfigError, Report
from gateway.config.settings import AgentSettings
from gateway.config.sources import Layer, Sources, Values, read_layers
from gateway.config.textfile import read_text
from gateway.nostr import kinds
from gateway.nostr.attestation import attest, attested_owner, tag_owner
from gateway.nostr.event import encode_json
from gateway.nostr.identity import Identity
from gateway.nostr.keys import Keys, npub
from gateway.workers.sandbox.vetting import describe, vet

ASSISTANT = "buzz-gateway-assistant"
# The relay's records are made from these, so the file must have them even if only this shell did.
_KEPT_FROM_ENVIRONMENT = (
    *("relay_url", "relay_dial", "relay_kind", "ca_file", "respond_to", "respond_to_allowlist"),
    *("team_channel", "admins", "agents", "agent_command", "agent_args"),
)
_FOR_A_TEAM = {
    "session_policy": "thread",
    "agents": "4",
    "follow_threads": "true",
    "tell_refused": "true",
    "progress_after": "30",
}
_IDENTITY = ("BUZZ_PRIVATE_KEY", "BUZZ_AUTH_TAG")
_is_for_a_shell = re.compile(r"^[ \t]*(export\s|set\s+-a)", re.MULTILINE).search


@dataclass(frozen=True)
class AgentFile:
    path: Path
    old_text: str | None
    text: str
    settings: AgentSettings
    """As they will be once the file is written."""
    key_origin: str | None
    """Where the key was found. None for a new one."""
    warnings: tuple[str, ...]

    def write(self) -> None:
        """Raises OSError. FileExistsError means that somebody else has written the file meanwhile."""
        if self.old_text is not None and read_text(self.path) != self.old_text:
            raise FileExistsError
        if self.old_text is None or self.text != self.old_text or self.path.stat().st_mode & 0o077:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private_file(self.path.resolve(), self.text, overwrite=self.old_text is not None)


def plan_agent_file(path: Path, name: str, owner: Keys | None, sources: Sources) -> AgentFile:
    """Without the `owner`'s key, the attestation is the one in the settings, if any. Writes nothing.

    Raises ConfigError.
    """
    report = Report()
    exists = os.path.lexists(path)
    if exists and not path.is_file():
        raise ConfigError([f"{path} is not a file. Name another with --output."])
    own = Values([Layer.read(path, report)] if exists else [], report)
    if exists:
        others = tuple(file for file in sources.env_files if file.resolve() != path.resolve())
        sources = replace(sources, env_files=(*others, path))
    given = Values(read_layers(sources, report), report)
    own.are_valid("private_key", "auth_tag")
    given.are_valid("private_key", "auth_tag")
    report.raise_problems()

    keys = given["private_key"] or Keys.generate()
    identity = _identity(path, keys, owner, own, given)
    changes = _defaults(path, name, own, given) | _chosen(sources, given)
    if "BUZZ_GATEWAY_TEAM_CHANNEL" in sources.flags:
        changes |= {
            SETTINGS[key].variable: text for key, text in _FOR_A_TEAM.items() if not given.is_set(key)
        }
    configuration = load_alone(replace(sources, flags=changes | identity))
    cautions: list[str] = []
    # A file from `keygen`, which holds nothing but the key, is as good as new.
    if own.variables().keys() <= {"BUZZ_PRIVATE_KEY"}:
        # The app's proof needs the key first, so there a key is no sign of an agent that already runs.
        if owner is None and own.is_set("private_key") and not given.is_set("agent_command"):
            changes["BUZZ_ACP_AGENT_COMMAND"] = ASSISTANT
            configuration = load_alone(replace(sources, flags=changes | identity))
        changes |= _safe_defaults(path, configuration, given, cautions)
        configuration = load_alone(replace(sources, flags=changes | identity))
    if configuration.service.agents_dir is None and _lies_in_workspace(path, configuration.agents[0]):
        cautions.append(
            f"{path} holds the key and lies in the workspace, where workers can read it. "
            "Move it, or set BUZZ_GATEWAY_WORKSPACE to another folder."
        )
    warnings = (*configuration.warnings, *cautions, *_overridden(changes | identity, given, path))

    if own["private_key"]:
        del identity["BUZZ_PRIVATE_KEY"]
    if own["auth_tag"] == configuration.agents[0].auth_tag:
        identity.pop("BUZZ_AUTH_TAG", None)
    old_text = read_text(path) if exists else None
    heading = f"# An agent's key and settings. Keep this file private.\n# Public key: {npub(keys.pubkey)}\n"
    try:
        text = with_variables(heading if old_text is None else old_text, identity | changes)
    except ValueError as error:
        raise ConfigError([str(error)]) from None
    if owner and (owner.nsec in text.lower() or owner.secret.hex() in text.lower()):
        raise ConfigError([f"{path} would hold the owner's secret key. Take it out of the settings."])
    origin = given.origin("private_key") if given["private_key"] else None
    return AgentFile(path, old_text, text, configuration.agents[0], origin, warnings)


def with_variables(text: str, variables: dict[str, str]) -> str:
    """Each takes the place of the lines that set it, in any of its forms. All other lines stay as they are."""
    waiting = {_setting_of(name): name for name in variables}
    replaced, parts = set(waiting), []
    as_lines = format_exports if _is_for_a_shell(text) else format_env_file
    for binding in parse_stream(io.StringIO(text)):
        original, setting = binding.original.string, _setting_of(binding.key or "")
        if setting not in replaced:
            parts.append(original)
        elif name := waiting.pop(setting, None):
            blank_lines = original[: len(original) - len(original.lstrip("\n"))]
            is_same = (binding.key, binding.value) == (name, variables[name])
            parts.append(original if is_same else blank_lines + as_lines({name: variables[name]}))
    kept = "".join(parts)
    added = as_lines({name: variables[name] for name in waiting.values()})
    return kept + ("\n" if added and kept and not kept.endswith("\n") else "") + added


def _setting_of(variable: str) -> str:
    return BY_VARIABLE[variable].variable.removesuffix("_FILE") if variable in BY_VARIABLE else variable


def _identity(path: Path, keys: Keys, owner: Keys | None, own: Values, given: Values) -> dict[str, str]:
    if keys == owner:
        given.problem("private_key", "this is the owner's key, and an agent needs its own. Unset it.")
    elif own["private_key"] not in (None, keys):
        given.problem("private_key", f"{path} has another key, which is never replaced. Unset this one.")
    tags = [tag for tag in (own["auth_tag"], given["auth_tag"]) if tag and tag_owner(tag, keys.pubkey)]
    owners = [tag[1] for tag in tags] + ([owner.pubkey] if owner else [])
    if len(set(owners)) > 1:
        given.problem(
            "auth_tag",
            f"the agent belongs to {npub(owners[0])}, and a relay never changes an agent's owner. "
            "Enroll it as that owner, or enroll a new agent under another name.",
        )
    elif owner is None and given.is_set("auth_tag") and given["auth_tag"] not in tags:
        given.problem("auth_tag", _wrong_tag(keys if given["private_key"] else None))
    elif owner is None and tags and not attested_owner(Identity(keys).sign(kinds.PROFILE, "", [tags[-1]])):
        given.problem(
            "auth_tag",
            f"the proof's conditions, {tags[-1][2]}, do not hold for a profile made now. "
            "Authorize the key in the Buzz app, whose proofs have none.",
        )
    given.report.raise_problems()
    # A signature differs each time, and a new one would change the file and the profile for nothing.
    tag = next((tag for tag in tags if not tag[2]), None)
    tag = tag or (attest(owner, keys.pubkey) if owner else given["auth_tag"])
    return {"BUZZ_PRIVATE_KEY": keys.nsec} | ({"BUZZ_AUTH_TAG": encode_json(tag).decode()} if tag else {})


def _wrong_tag(keys: Keys | None) -> str:
    if keys is None:
        return "it is for a key that was not given. Name that key's env file with --output."
    return (
        f"this is not an ownership proof for the agent's key, {npub(keys.pubkey)}. Authorize that key, in hex, "
        'in the Buzz app, and copy the whole proof, which starts with ["auth",.'
    )


def _defaults(path: Path, name: str, own: Values, given: Values) -> dict[str, str]:
    defaults = {}
    if not own.is_set("display_name"):
        defaults["BUZZ_ACP_DISPLAY_NAME"] = name
    if not own.is_set("agent_name") and parsers.is_agent_name(path.stem):
        defaults["BUZZ_GATEWAY_AGENT_NAME"] = path.stem
    if not given.is_set("relay_url"):
        defaults["BUZZ_RELAY_URL"] = given["relay_url"]
    # An agent that exists already may be relying on the usual default.
    if not given.is_set("agent_command") and not given.is_set("private_key"):
        defaults["BUZZ_ACP_AGENT_COMMAND"] = ASSISTANT
    return defaults


def _safe_defaults(
    path: Path, configuration: Configuration, given: Values, cautions: list[str]
) -> dict[str, str]:
    """For a new file: a workspace that does not hold it, and the sandbox where that works."""
    service, (agent,), defaults = configuration.service, configuration.agents, {}
    if service.agents_dir or not given.is_set("workspace"):
        # This is also what an agent in a folder of agents gets by itself.
        own = service.data_dir / "workspaces" / path.stem
        agent = replace(agent, workspace=given["workspace"] / path.stem if given["workspace"] else own)
        if not service.agents_dir:
            # With a ~, the file can move to another host or user.
            home = os.path.expanduser("~")  # noqa: PTH111 (it never raises)
            written = Path("~", own.relative_to(home)) if own.is_relative_to(home) else own
            defaults["BUZZ_GATEWAY_WORKSPACE"] = str(written)
    if given.is_set("sandbox") or agent.share_key or agent.launch_prefix:
        return defaults
    agent = replace(agent, sandbox=True, secret_files=(*agent.secret_files, path.absolute()))
    try:
        cautions += describe(vet(agent, [agent])).warnings
    except OSError as error:
        cautions.append(f"the sandbox is left off. {error}")
        return defaults
    return defaults | {"BUZZ_GATEWAY_SANDBOX": "on"}


def _lies_in_workspace(path: Path, agent: AgentSettings) -> bool:
    return path.resolve().is_relative_to(agent.workspace.resolve())


def _overridden(variables: dict[str, str], given: Values, path: Path) -> list[str]:
    _, environment, *_ = given.layers
    return [
        f"{name} is set in this shell too, and there it outranks {path}. Unset it before you run the agent."
        for name, value in variables.items()
        if name != "BUZZ_PRIVATE_KEY"  # It has been found to be the same key, perhaps in another spelling.
        and (entry := environment.find(BY_VARIABLE[name]))
        and entry.value != value
    ]


def _chosen(sources: Sources, given: Values) -> dict[str, str]:
    """The flags, with paths that hold from any folder."""
    _, environment, *_ = given.layers
    inherited = {
        SETTINGS[key].variable: entry.value
        for key in _KEPT_FROM_ENVIRONMENT
        if (entry := environment.find(SETTINGS[key]))
    }
    chosen = {}
    for name, value in {**inherited, **sources.flags}.items():
        is_path = BY_VARIABLE[name].parse in (parsers.path, parsers.file_text)
        if _setting_of(name) not in (*_IDENTITY, "BUZZ_GATEWAY_AGENTS_DIR"):
            is_relative = (is_path or (name.endswith("_COMMAND") and "/" in value)) and value[:1] not in "~/"
            chosen[name] = str(Path(value).absolute()) if is_relative else value
    return chosen
