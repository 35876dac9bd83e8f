"""Where settings come from, and which source wins."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config import parsers
from gateway.config.catalogue import BY_VARIABLE, SETTINGS, Setting, forms
from gateway.config.envfile import Entry, read_env_file, unquote
from gateway.config.report import Report, quoted
from gateway.config.textfile import read_text

_PROCESS_START = time.time()


@dataclass(frozen=True, kw_only=True)
class Sources:
    """What a command was started with. Files are read afresh by each load."""

    flags: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The text of each flag that was given, under its variable's name."""
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    env_files: tuple[Path, ...] = ()
    started_at: float = _PROCESS_START


@dataclass(frozen=True)
class Layer:
    entries: Mapping[str, Entry]
    file: Path | None = None

    @classmethod
    def read(cls, path: Path, report: Report) -> "Layer":
        return cls(read_env_file(path, report), path.absolute())

    def find(self, setting: Setting) -> Entry | None:
        for name in (setting.variable, *setting.aliases):
            entry = self.entries.get(name)
            if entry is not None and (entry.value.strip() or setting.keeps_empty):
                return entry
        return None


def read_layers(sources: Sources, report: Report) -> list[Layer]:
    """The flags, the environment, then the env files from last to first."""
    flags = {name: Entry(text, BY_VARIABLE[name].flag) for name, text in sources.flags.items()}
    environ = {
        name: Entry(unquote(text) if name in BY_VARIABLE else text, name)
        for name, text in sources.environ.items()
    }
    files = [Layer.read(path, report) for path in sources.env_files]
    return [Layer(flags), Layer(environ), *reversed(files)]


class Values:
    """Settings by key, from layers in order of precedence.

    A bad value is reported and reads as the default, so that a load goes on to find the other problems.
    """

    def __init__(self, layers: Sequence[Layer], report: Report) -> None:
        self.layers = layers
        self.report = report
        self._parsed: dict[str, Any] = {}
        self._bad: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self._parsed:
            self._parsed[key] = self._parse(SETTINGS[key])
        return self._parsed[key]

    def under(self, layer: Layer, report: Report) -> "Values":
        """These values, overridden by one more layer."""
        return Values([layer, *self.layers], report)

    def rank(self, key: str) -> int:
        """The position of the layer that sets it; lower wins."""
        return next((rank for rank, _, _ in self._given(SETTINGS[key])), len(self.layers))

    def is_set(self, key: str) -> bool:
        return self.rank(key) < len(self.layers)

    def are_valid(self, *keys: str) -> bool:
        """Whether all of these parsed. A bad one reads as its default, so comparing it would mislead."""
        for key in keys:
            self[key]
        return self._bad.isdisjoint(keys)

    def text(self, key: str) -> str:
        """What the layer that wins gives for a setting, parsed or not."""
        return next((entry.value for _, _, entry in self._given(SETTINGS[key])), "")

    def origin(self, key: str) -> str:
        setting = SETTINGS[key]
        return next((entry.origin for _, _, entry in self._given(setting)), setting.variable)

    def problem(self, key: str, message: str) -> None:
        self._bad.add(key)
        self.report.problem(f"{self.origin(key)}: {message}")

    def warn(self, key: str, message: str) -> None:
        self.report.warn(f"{SETTINGS[key].variable}: {message}")

    def every_text(self, key: str) -> Iterator[str]:
        """What each layer gives for a setting, overridden or not."""
        setting = SETTINGS[key]
        for layer in self.layers:
            for form in forms(setting):
                for name in layer.entries.keys() & {form.variable, *form.aliases}:
                    try:
                        yield _text(setting, form, layer.entries[name])
                    except ValueError:
                        continue

    def variables(self) -> dict[str, str]:
        """The text of every variable, setting or not. It is empty only if no layer gives it a value."""
        merged: dict[str, str] = {}
        for layer in self.layers:
            merged |= {name: entry.value for name, entry in layer.entries.items() if not merged.get(name)}
        return merged

    def env_files_in(self, key: str) -> list[Path]:
        """The env files in the folder that a setting names, by name, without those that are layers here."""
        folder: Path = self[key]
        try:
            listed = [file for file in folder.iterdir() if file.name[0] != "."]
        except OSError as error:
            self.problem(key, f"{folder} cannot be read: {error.strerror}.")
            return []
        layers = {os.path.realpath(layer.file) for layer in self.layers if layer.file}
        listed = [file for file in listed if os.path.realpath(file) not in layers]
        files = [file for file in listed if file.suffix == ".env"]
        for file in set(listed).difference(files):
            if file.name.lower().endswith((".env", ".env.txt")):
                self.warn(key, f"{quoted(file.name)} is ignored. Rename it, so that it ends in .env.")
        if not files:
            self.warn(key, "it holds no NAME.env file yet.")
        return sorted(files)

    def secret_files(self) -> tuple[Path, ...]:
        files = {layer.file for layer in self.layers if layer.file} | set(self["fallbacks"] or ())
        for setting in SETTINGS.values():
            for _, form, entry in self._given(setting) if setting.secret else ():
                if form is not setting:
                    with suppress(ValueError):
                        files.add(parsers.path(entry.value.strip()))
        return tuple(sorted(files))

    def _given(self, setting: Setting) -> Iterator[tuple[int, Setting, Entry]]:
        for rank, layer in enumerate(self.layers):
            for form in forms(setting):
                if entry := layer.find(form):
                    yield rank, form, entry

    def _parse(self, setting: Setting) -> Any:
        given = list(self._given(setting))
        try:
            if len(given) > 1 and given[0][0] == given[1][0]:
                raise ValueError(f"{given[1][2].origin} is set too. Keep one of them.")
            if given:
                return setting.parse(_text(setting, *given[0][1:]))
        except parsers.Adjusted as adjusted:
            self.warn(setting.key, str(adjusted))
            if adjusted.value is not None:
                return adjusted.value
        except ValueError as error:
            self.problem(setting.key, str(error))
        return None if setting.default is None else setting.parse(setting.default)


def _text(setting: Setting, form: Setting, entry: Entry) -> str:
    text = entry.value.strip()
    if form is not setting:
        path = parsers.path(text)
        return secret_in(path, setting) if setting.secret else read_text(path).strip()
    if entry.cut_at_hash and setting.parse is parsers.prose:
        raise ValueError("its # could be text or a comment. Put the value in quotes.")
    if setting.parse is parsers.prose and any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("it is not UTF-8 text.")
    return text


def secret_in(path: Path, setting: Setting) -> str:
    """The bare secret, or the setting's line in an env file such as `keygen` writes."""
    lines = [line.strip() for line in read_text(path).split("\n")]
    if entry := Layer.read(path, Report()).find(setting):
        return entry.value.strip()
    if secret := unquote("\n".join(line for line in lines if not line.startswith("#"))):
        return secret
    raise ValueError(f"{path} is empty.")
