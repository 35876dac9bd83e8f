"""The ACP methods that concern sessions. Importing this loads the model library, which takes seconds."""

import asyncio
from collections.abc import Awaitable
from pathlib import Path
from uuid import uuid4

from gateway.acp.jsonrpc import Json, Peer
from gateway.assistant.content import read_hints, read_prompt, read_system_prompt
from gateway.assistant.errors import BadParams, Failure
from gateway.assistant.provider import Provider
from gateway.assistant.saved import read_history, remove_old_histories
from gateway.assistant.servers import McpServers, read_specs
from gateway.assistant.session import Session
from gateway.assistant.settings import Settings
from gateway.assistant.turn import Turn

MODES = ("default", "bypassPermissions", "dontAsk", "plan")


class Methods:
    def __init__(self, peer: Peer, settings: Settings) -> None:
        self._peer, self._settings, self._provider = peer, settings, Provider(settings)
        self._sessions: dict[str, Session] = {}
        self._turns: dict[str, Turn] = {}
        remove_old_histories()

    async def open_session(self, params: Json, *, resumes: bool) -> Json:
        """A resumed session keeps its history. All else comes from `params`, as for a new one."""
        settings, cwd = self._settings, Path(str(params.get("cwd")))
        specs, prompt = read_specs(params), read_system_prompt(params)
        if not (cwd.is_absolute() and cwd.is_dir()):
            raise BadParams("`cwd` must be the absolute path of a folder that exists.")
        session_id = str(params.get("sessionId")) if resumes else uuid4().hex
        if earlier := self._sessions.get(session_id):
            await self._close_session(earlier)
        history = earlier.history if earlier else read_history(session_id) if resumes else []
        if 0 < settings.limits.max_sessions <= len(self._sessions):
            raise BadParams("Too many sessions. Close one, or raise BUZZ_AGENT_MAX_SESSIONS.")
        servers, model = McpServers(settings), settings.model
        session = Session(
            session_id, self._peer, servers, settings.limits, cwd, prompt, read_hints(cwd), model
        )
        session.history = history
        self._sessions[session.id] = session
        try:
            for spec in specs:
                await servers.start(spec, str(cwd))
        except Failure:
            await self._close_session(session)
            raise
        names = await self._provider.list_models()
        listed = [{"modelId": name, "name": name} for name in (names if model in names else [model, *names])]
        models = {"currentModelId": model, "availableModels": listed}
        modes = {"currentModeId": session.mode, "availableModes": [{"id": m, "name": m} for m in MODES]}
        return {"sessionId": session.id, "models": models, "modes": modes, **_options(session)}

    def call(self, method: str, params: Json) -> Json | Awaitable[Json]:
        """Acts before it returns, so that requests take effect in the order that the client sent them."""
        session = self._sessions.get(str(params.get("sessionId")))
        if session is None:
            raise BadParams("Unknown session. Open one with session/new.")
        turn = self._turns.get(session.id)
        match method, params:
            case "session/prompt", _:
                if turn:
                    raise BadParams("A turn is running in this session. Wait for it, steer it or cancel it.")
                self._turns[session.id] = Turn(session, self._provider, read_prompt(params))
                return self._await_turn(session.id)
            case "_session/steering", _:
                is_injected = turn and turn.steer(read_prompt(params))
                return {"outcome": "injected" if is_injected else "promptRequired"}
            case "_goose/unstable/session/steer", {"expectedRunId": run_id}:
                if not (turn and turn.run_id == run_id and turn.steer(read_prompt(params))):
                    raise BadParams("`expectedRunId` is not the active run. Send session/prompt instead.")
                return {"runId": run_id, "messageId": f"steer_{uuid4().hex}"}
            case "_goose/unstable/session/system-prompt/set", {"text": str(text)}:
                session.system_prompt = read_system_prompt({"systemPrompt": text})
            case "session/set_model", {"modelId": str(model)} if model.strip():
                session.model = model
            case "session/set_mode", {"modeId": mode} if mode in MODES:
                session.mode = mode
            case "session/set_config_option", {"configId": "mode", "value": mode} if mode in MODES:
                session.mode = mode
                return _options(session)
            case "session/close", _:
                return self._close_session(session)
            case _:
                raise BadParams(f"{method} has an empty or unknown value. session/new lists the choices.")
        return {}

    def cancel(self, session_id: str) -> None:
        if turn := self._turns.get(session_id):
            turn.cancel()

    async def close(self) -> None:
        await asyncio.gather(*(session.servers.close() for session in self._sessions.values()))

    async def _await_turn(self, session_id: str) -> Json:
        try:
            return await self._turns[session_id].result()
        finally:
            del self._turns[session_id]

    async def _close_session(self, session: Session) -> Json:
        self._sessions.pop(session.id, None)
        if turn := self._turns.get(session.id):
            turn.cancel()
            await turn.wait_until_ended()
        await session.servers.close()
        return {}


def _options(session: Session) -> Json:
    option = {"id": "mode", "name": "Mode", "category": "mode", "type": "select"}
    choices = [{"value": mode, "name": mode} for mode in MODES]
    return {"configOptions": [{**option, "options": choices, "currentValue": session.mode}]}
