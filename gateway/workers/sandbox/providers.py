"""The providers whose keys stay in the gateway, and which of them a worker's environment uses."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

CERTIFICATE_FILES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_MODELS = r"GET /models(/\w[\w.:-]*)?"


class Provider(NamedTuple):
    name: str
    key_variables: tuple[str, ...]
    url_variables: tuple[str, ...]
    """The first that is set names its server. In a worker, all of them name the proxy."""
    origin: str
    version: str
    calls: str
    """A pattern of the methods and paths that are passed on, without the version."""


OPENAI = Provider(
    "openai",
    ("CODEX_API_KEY", "OPENAI_API_KEY"),
    ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_HOST"),
    "https://api.openai.com",
    "/v1",
    rf"POST /(responses(/compact|/input_tokens)?|chat/completions|embeddings)|{_MODELS}",
)
OPENAI_COMPAT = OPENAI._replace(
    name="openai-compat", key_variables=("OPENAI_COMPAT_API_KEY",), url_variables=("OPENAI_COMPAT_BASE_URL",)
)
_CODEX_OWN = OPENAI._replace(name="codex", key_variables=(), url_variables=())
PROVIDERS = (
    Provider(
        "anthropic",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_HOST"),
        "https://api.anthropic.com",
        "/v1",
        rf"POST /messages(/count_tokens)?|{_MODELS}",
    ),
    OPENAI,
    OPENAI_COMPAT,
    Provider(
        "gemini",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
        ("GOOGLE_GEMINI_BASE_URL",),
        "https://generativelanguage.googleapis.com",
        "/v1beta",
        r"POST /models/\w[\w.-]*:(generateContent|streamGenerateContent|countTokens|embedContent|"
        rf"batchEmbedContents)|{_MODELS}",
    ),
)
SHORTEST_KEY = 12
_VERSION = re.compile(r"/v1(alpha|beta)?(?=/)")


@dataclass(frozen=True)
class Route:
    """One provider, as one worker uses it."""

    provider: Provider
    base_url: str | None = field(repr=False)
    """None for the provider's own server."""
    keys: Mapping[str, str] = field(repr=False)
    """By variable. Empty for a server that needs none, or a login that the agent holds."""

    @property
    def is_official(self) -> bool:
        origin = self.provider.origin
        return self.base_url in (None, origin, origin + self.provider.version)

    def url_for(self, method: str, path: str) -> str | None:
        """None unless it is one of the provider's known calls. SDKs differ on who adds the version."""
        version = _VERSION.match(path)
        call = path[version.end() :] if version else path
        if not re.fullmatch(self.provider.calls, f"{method} {call}", re.ASCII):
            return None
        if self.is_official:
            return self.provider.origin + (version[0] if version else self.provider.version) + call
        base, mark, query = str(self.base_url).partition("?")
        return base.rstrip("/") + path + mark + query


def routes_for(env: Mapping[str, str], codex: "CodexProvider | None" = None) -> list[Route]:
    routes = []
    for provider in PROVIDERS:
        names = provider.key_variables
        base_url = next((env[name] for name in provider.url_variables if env.get(name)), None)
        if provider is OPENAI and codex and codex.name is None:
            base_url = codex.table.get("base_url", base_url)
        elif provider is OPENAI and codex and not base_url:
            # A key that Codex's settings give to another server is not OpenAI's, whatever its name.
            names = tuple(name for name in names if name != codex.table.get("env_key"))
        elif provider.name == "gemini" and env.get("GOOGLE_GENAI_USE_VERTEXAI", "").lower() in ("true", "1"):
            # This one is then Vertex's key, for another host and other paths.
            names = tuple(name for name in names if name != "GOOGLE_API_KEY")
        routes.append(_route(provider, base_url, names, env))
    if codex and codex.name is not None:
        routes.append(_route(_CODEX_OWN, codex.table.get("base_url"), [codex.table.get("env_key", "")], env))
    return [route for route in routes if route.keys or route.base_url]


def _route(provider: Provider, base_url: str | None, names: Iterable[str], env: Mapping[str, str]) -> Route:
    keys = {name: key for name in names if (key := env.get(name, "").strip())}
    return Route(provider, base_url and base_url.strip().rstrip("/"), keys)


def without_keys(value: Any, dummies: Mapping[str, str]) -> Any:
    """Text, or JSON's containers of it, with each real key replaced wherever the operator has repeated it."""
    match value:
        case str():
            for key in sorted(dummies, key=len, reverse=True):
                # Local servers take words such as `none` or `ollama`, which are no secret and occur elsewhere.
                if len(key) >= SHORTEST_KEY or (value == key and not key.isalpha()):
                    value = value.replace(key, dummies[key])
            return value
        case list() | tuple():
            return [without_keys(item, dummies) for item in value]
        case dict():
            return {name: without_keys(item, dummies) for name, item in value.items()}
    return value


class CodexProvider(NamedTuple):
    """Codex takes its server from its settings and not from a variable."""

    name: str | None
    """None for the built-in one."""
    table: dict[str, Any]

    @classmethod
    def read(cls, env: Mapping[str, str], settings_file: Path) -> "CodexProvider":
        """Settings that cannot be read count as empty, and Codex itself then says what is wrong with them."""
        in_file, in_variable = {}, _codex_config(env)
        with suppress(OSError, ValueError):
            in_file = tomllib.loads(settings_file.read_text("utf-8-sig"))
        config = in_file | in_variable
        name = env.get("MODEL_PROVIDER") or config.get("model_provider")
        table: dict[str, Any] = {}
        for source in (in_file, in_variable):
            with suppress(KeyError, TypeError):
                table |= source["model_providers"][name]
        if table and all(isinstance(table.get(key, ""), str) for key in ("base_url", "env_key")):
            return cls(str(name), table)
        base_url = config.get("openai_base_url")
        return cls(None, {"base_url": base_url} if isinstance(base_url, str) else {})

    def variables(
        self, env: Mapping[str, str], route: Route, url: str, *, may_search: bool
    ) -> dict[str, str]:
        """What makes Codex call `url`, if this is its route. Its built-in provider would first try a WebSocket."""
        if route.provider is not (_CODEX_OWN if self.name else OPENAI) or not (self.name or route.keys):
            return {}
        own = {"name": "OpenAI", "wire_api": "responses", "env_key": next(iter(route.keys), "")}
        table = (self.table if self.name else own) | {"base_url": url, "supports_websockets": False}
        name, config = self.name or "gateway", _codex_config(env)
        config |= {"model_provider": name, "model_providers": {name: table}}
        if not may_search:
            config.setdefault("web_search", "disabled")  # The provider would fetch pages for it.
        return {"MODEL_PROVIDER": name, "CODEX_CONFIG": json.dumps(config)}


def _codex_config(env: Mapping[str, str]) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(config := json.loads(env.get("CODEX_CONFIG") or "{}"), dict):
            return config
    return {}
