"""How to run each real agent against the scripted model server, with no account. Programs come from PATH."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

NAMES = ("claude", "codex", "gemini", "opencode", "hermes")


@dataclass(frozen=True)
class RealAgent:
    command: str
    args: tuple[str, ...]
    env: dict[str, str]
    """The whole environment that it needs, with HOME and PATH."""


def chosen_agents() -> list[str]:
    """The agents that BUZZ_TEST_AGENTS asks for."""
    names = os.environ.get("BUZZ_TEST_AGENTS", "").replace(",", " ").split()
    if unknown := set(names) - set(NAMES):
        raise ValueError(f"BUZZ_TEST_AGENTS names {sorted(unknown)}; choose from {', '.join(NAMES)}")
    return names


def real_agent(name: str, home: Path, model_url: str) -> RealAgent:
    """Write the agent's settings into the scratch `home`, and say how to start it."""
    home.mkdir(parents=True, exist_ok=True)
    env = {"HOME": str(home), "PATH": os.environ["PATH"]}
    match name:
        case "claude":
            env |= {"ANTHROPIC_BASE_URL": model_url, "ANTHROPIC_API_KEY": "dummy"}
            env |= {"CLAUDE_CODE_MAX_RETRIES": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
            return RealAgent("claude-agent-acp", (), env)
        case "codex":
            _write(
                home / ".codex/config.toml",
                'model = "gpt-5.5"\nmodel_provider = "mock"\n[model_providers.mock]\nname = "mock"\n'
                f'base_url = "{model_url}/v1"\nwire_api = "responses"\nenv_key = "OPENAI_API_KEY"\n'
                "[analytics]\nenabled = false\n[features]\nplugins = false\n",
            )
            return RealAgent("codex-acp", (), env | {"OPENAI_API_KEY": "dummy"})
        case "gemini":
            settings = {
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "privacy": {"usageStatisticsEnabled": False},
            }
            _write(home / ".gemini/settings.json", json.dumps(settings))
            env |= {"GOOGLE_GEMINI_BASE_URL": model_url, "GEMINI_API_KEY": "dummy"}
            env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
            return RealAgent("gemini", ("--acp", "-m", "gemini-2.5-pro"), env)
        case "opencode":
            # Without a provider of its own it would send the conversation to a hosted model.
            options = {"baseURL": f"{model_url}/v1", "apiKey": "dummy"}
            provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"mock-model": {}}}
            config = {
                "model": "mock/mock-model",
                "provider": {"mock": provider},
                "enabled_providers": ["mock"],
            }
            env |= {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_CONFIG_CONTENT": json.dumps(config)}
            return RealAgent("opencode", ("acp",), env)
        case "hermes":
            _write(
                home / ".hermes/config.yaml",
                f"model:\n  provider: custom\n  default: mock-model\n  base_url: {model_url}/v1\n"
                "  api_key: dummy\n  context_length: 200000\n",
            )
            return RealAgent("hermes-acp", (), env)
    raise ValueError(f"There is no recipe for {name}; choose from {', '.join(NAMES)}")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
