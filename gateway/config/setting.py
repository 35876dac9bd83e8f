"""What one declaration says about a setting."""

from dataclasses import dataclass
from enum import Flag, auto

from gateway.config import parsers


class Scope(Flag):
    """Which commands a setting matters to."""

    SERVICE = auto()
    WORKER = auto()
    AGENT = auto()
    ALL = SERVICE | WORKER | AGENT


@dataclass(frozen=True)
class Setting:
    variable: str
    parse: parsers.Parser
    default: str | None
    help: str
    scope: Scope = Scope.AGENT
    default_means: str = ""
    """Describes a default that is worked out, and so is not a value."""
    aliases: tuple[str, ...] = ()
    secret: bool = False
    has_file: bool = False
    """Whether `VARIABLE_FILE` can name a file that holds the value."""
    has_flag: bool = True
    hidden: bool = False
    keeps_empty: bool = False
    """Whether an empty value is a value. For all others it means unset."""

    @property
    def key(self) -> str:
        """The variable without its prefix, in lower case: how the code names the setting."""
        name = self.variable.removeprefix("BUZZ_")
        return name.removeprefix("ACP_").removeprefix("GATEWAY_").lower()

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def description(self) -> str:
        if isinstance(self.parse, parsers.Choice):
            return f"{self.help} One of {', '.join(f'`{word}`' for word in self.parse.words)}."
        return self.help

    @property
    def file_form(self) -> "Setting":
        help = f"A file that holds `{self.variable}`."
        return Setting(f"{self.variable}_FILE", parsers.path, None, help, self.scope)
