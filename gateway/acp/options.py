"""What a session offers to choose from: models, effort and modes, in ACP's newer form and its older."""

from dataclasses import dataclass

from gateway.acp.jsonrpc import Json, dig, objects, string

# For a category: its part of the session, the list, an entry's key, the current one, and how to set it.
_OLDER_FORMS = {
    "model": ("models", "availableModels", "modelId", "currentModelId", "session/set_model", "modelId"),
    "mode": ("modes", "availableModes", "id", "currentModeId", "session/set_mode", "modeId"),
}


@dataclass(frozen=True)
class Selector:
    """One way to choose: send `method` with `params` and the value under `value_key`."""

    values: tuple[str, ...]
    current: str | None
    method: str
    value_key: str
    params: Json


def selectors(config: Json, category: str) -> list[Selector]:
    """The ways to choose a `model`, a `thought_level` or a `mode`, the preferred one first."""
    found = []
    for option in objects(config.get("configOptions")):
        option_id = option.get("configId") or option.get("id")
        if isinstance(option_id, str) and (option.get("category") or option_id) == category:
            entries = objects(option.get("options"))
            entries += [entry for group in entries for entry in objects(group.get("options"))]
            values, current = _strings(entries, "value"), string(option.get("currentValue"))
            params = {"configId": option_id}
            found.append(Selector(values, current, "session/set_config_option", "value", params))
    if category in _OLDER_FORMS:
        part, listing, key, current_key, method, value_key = _OLDER_FORMS[category]
        values = _strings(objects(dig(config, part, listing)), key)
        current = string(dig(config, part, current_key))
        if values or current:
            found.append(Selector(values, current, method, value_key, {}))
    return found


def offered(config: Json, category: str) -> list[str]:
    return list(dict.fromkeys(value for way in selectors(config, category) for value in way.values))


def current_value(config: Json, category: str) -> str | None:
    return next((way.current for way in selectors(config, category) if way.current), None)


def _strings(entries: list[Json], key: str) -> tuple[str, ...]:
    return tuple(entry[key] for entry in entries if isinstance(entry.get(key), str))
