"""How to run each real agent against the scripted model server, with no account. Programs come from PATH.

The older Codex adapter has the name of the newer, so BUZZ_TEST_OLD_CODEX gives its path.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

NAMES = ("claude", "codex", "codex-0.16", "gemini", "opencode", "hermes", "copilot", "qwen", "pi", "vibe")

BUILD = "Bash " + json.dumps(
    {"command": "until [ -e go ]; do sleep 0.2; done", "description": "Build", "run_in_background": True}
)
"""Claude's call of a command that runs in the background until the workspace has a file `go`."""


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
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
    # Whatever else an agent would fetch ends at the model server, and so stays on loopback.
    for variable, value in {"http": model_url, "https": model_url, "no": "127.0.0.1,localhost"}.items():
        env[f"{variable}_proxy"] = env[f"{variable.upper()}_PROXY"] = value
    match name:
        case "claude":
            env |= {"ANTHROPIC_BASE_URL": model_url, "ANTHROPIC_API_KEY": "dummy"}
            env |= {"CLAUDE_CODE_MAX_RETRIES": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
            return RealAgent("claude-agent-acp", (), env)
        case "codex" | "codex-0.16":
            _write(
                home / ".codex/config.toml",
                'model = "gpt-5.5"\nmodel_provider = "mock"\n[model_providers.mock]\nname = "mock"\n'
                f'base_url = "{model_url}/v1"\nwire_api = "responses"\nenv_key = "OPENAI_API_KEY"\n'
                "[analytics]\nenabled = false\n[features]\nplugins = false\n",
            )
            command = "codex-acp" if name == "codex" else os.environ["BUZZ_TEST_OLD_CODEX"]
            return RealAgent(command, (), env | {"OPENAI_API_KEY": "dummy"})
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
        case "copilot":
            env |= {"COPILOT_PROVIDER_BASE_URL": f"{model_url}/v1", "COPILOT_PROVIDER_API_KEY": "dummy"}
            return RealAgent("copilot", (), env | {"COPILOT_MODEL": "mock-model", "COPILOT_OFFLINE": "true"})
        case "qwen":
            settings = {
                "privacy": {"usageStatisticsEnabled": False},
                "model": {"generationConfig": {"maxRetries": 0}},
            }
            _write(home / ".qwen/settings.json", json.dumps(settings))
            env |= {"OPENAI_BASE_URL": f"{model_url}/v1", "OPENAI_API_KEY": "dummy"}
            return RealAgent("qwen", (), env | {"OPENAI_MODEL": "mock-model"})
        case "pi":
            provider = {"baseUrl": f"{model_url}/v1", "api": "openai-completions", "apiKey": "dummy"}
            models = {"providers": {"mock": provider | {"models": [{"id": "mock-model"}]}}}
            _write(home / ".pi/agent/models.json", json.dumps(models))
            settings = {"defaultProvider": "mock", "defaultModel": "mock-model", "retry": {"maxRetries": 1}}
            _write(home / ".pi/agent/settings.json", json.dumps(settings))
            return RealAgent("pi-acp", (), env | {"PI_OFFLINE": "1"})
        case "vibe":
            _write(
                home / ".vibe/config.toml",
                'active_model = "mock"\nenable_telemetry = false\nenable_update_checks = false\n'
                "api_retry_max_elapsed_time = 1\n"
                f'[[providers]]\nname = "mock"\napi_base = "{model_url}/v1"\napi_key_env_var = "OPENAI_API_KEY"\n'
                '[[models]]\nname = "mock-model"\nprovider = "mock"\nalias = "mock"\n',
            )
            return RealAgent("vibe-acp", (), env | {"OPENAI_API_KEY": "dummy"})
    raise ValueError(f"There is no recipe for {name}; choose from {', '.join(NAMES)}")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def shell_call(name: str, command: str) -> str:
    """A call of the agent's own shell tool, for a `[[tool …]]` or `[[first …]]` directive."""
    if name.startswith("codex"):
        return f"exec_command {json.dumps({'cmd': command})}"
    tools = {
        "claude": "Bash",
        "gemini": "run_shell_command",
        "qwen": "run_shell_command",
        "hermes": "terminal",
    }
    described = {"description": "A test"} if name in ("copilot", "opencode") else {}
    return f"{tools.get(name, 'bash')} {json.dumps({'command': command} | described)}"


def question_call(name: str) -> str:
    """A call of the agent's own tool for questions, which offers Production and Staging."""
    options = [{"label": label, "description": "A place"} for label in ("Production", "Staging")]
    question = {"question": "Deploy where?", "header": "Target", "options": options}
    question |= {"id": "place"} if name == "codex" else {"multiSelect": False}
    tools = {"claude": "AskUserQuestion", "codex": "request_user_input", "qwen": "ask_user_question"}
    return f"{tools[name]} {json.dumps({'questions': [question]})}"
