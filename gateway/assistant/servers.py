"""A session's MCP servers: the tools that the model sees, and the hooks that it does not."""

import asyncio
import base64
import json
import logging
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
import structlog
from fastmcp import Client
from fastmcp.client.transports import ClientTransport, SSETransport, StdioTransport, StreamableHttpTransport
from mcp import MCPError, types
from pydantic_ai.messages import BinaryContent
from pydantic_ai.tools import ToolDefinition

from gateway.acp.jsonrpc import Json
from gateway.assistant.content import clip
from gateway.assistant.errors import BadParams, Failure
from gateway.assistant.settings import Settings

MAX_HOOK_BYTES = 16 << 10

# The library logs a traceback, URL included, for each dropped connection. The failed call says enough.
logging.getLogger("mcp").setLevel(logging.CRITICAL)


class LocalServer(msgspec.Struct):
    name: str
    command: str
    args: list[str] = []
    env: list[dict[str, str]] = []


class RemoteServer(msgspec.Struct):
    name: str
    type: Literal["http", "sse"]
    url: str
    headers: list[dict[str, str]] = []


def read_specs(params: Json) -> list[LocalServer | RemoteServer]:
    try:
        entries = msgspec.convert(params.get("mcpServers", []), list[dict[str, Any]])
        return [
            msgspec.convert(each, RemoteServer) if "url" in each else msgspec.convert(each, LocalServer)
            for each in entries
        ]
    except msgspec.ValidationError as error:
        raise BadParams(f"`mcpServers` must list stdio, http or sse servers: {error}") from None


class ToolResult(NamedTuple):
    text: str
    failed: bool = True
    images: tuple[BinaryContent, ...] = ()


class McpServers:
    def __init__(self, settings: Settings) -> None:
        self.definitions: list[ToolDefinition] = []
        self.routes: dict[str, tuple[Any, str]] = {}
        self.hooks: dict[str, list[Any]] = {}
        self._clients: list[Any] = []
        self._settings = settings

    async def start(self, spec: LocalServer | RemoteServer, cwd: str) -> None:
        try:
            # Some servers exit when their first request is not `initialize`, so nothing is probed.
            client: Any = Client(self._transport(spec, cwd), name=spec.name, mode="legacy")
            self._clients.append(client)
            async with asyncio.timeout(self._settings.limits.mcp_init_timeout_secs):
                tools = await (await client.__aenter__()).list_tools()
        except Exception as error:
            cause = f"MCP server {spec.name!r} did not start: {_describe(error) or 'it gave no answer'}"
            fix = "command" if isinstance(spec, LocalServer) else "URL and headers"
            raise Failure("server_error", f"{cause}. Check its {fix}.") from error
        for tool in tools:
            if not tool.name.startswith("_"):
                # Providers take these characters only, at most 64 of them, and no name twice.
                name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{spec.name}__{tool.name}")[-64:]
                name = f"{name[-58:]}_{len(self.routes)}" if name in self.routes else name
                self.routes[name] = client, tool.name
                shape = {"description": tool.description, "parameters_json_schema": tool.input_schema}
                self.definitions.append(ToolDefinition(name=name, strict=False, **shape))
            elif self._settings.hook_servers & {"*", spec.name}:
                self.hooks.setdefault(tool.name, []).append(client)

    def _transport(self, spec: LocalServer | RemoteServer, cwd: str) -> ClientTransport:
        if isinstance(spec, RemoteServer):
            headers = {entry["name"]: entry["value"].strip() for entry in spec.headers}
            return (SSETransport if spec.type == "sse" else StreamableHttpTransport)(spec.url, headers)
        env = self._settings.tool_env | {entry["name"]: entry["value"] for entry in spec.env}
        return StdioTransport(spec.command, spec.args, env=env, cwd=cwd, keep_alive=False)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients), return_exceptions=True)

    async def call(self, name: str, arguments: Json) -> ToolResult:
        result = await _call(*self.routes[name], arguments, self._settings.limits.tool_timeout_secs)
        return result._replace(text=clip(result.text, self._settings.limits.max_tool_result_text_bytes))

    async def ask_hooks(self, hook: str) -> str:
        """A line for each server with something to say, in JSON so that it cannot pose as the user."""
        clients, timeout = self.hooks.get(hook, []), self._settings.limits.hook_timeout_ms / 1000
        results = await asyncio.gather(*(_call(client, hook, {}, timeout) for client in clients))
        return "\n".join(
            json.dumps({"hook": hook, "server": client.name, "text": clip(result.text, MAX_HOOK_BYTES)})
            for client, result in zip(clients, results, strict=True)
            if result.text.strip() and not result.failed
        )


async def _call(client: Any, tool: str, arguments: Json, timeout: float) -> ToolResult:
    """Every fault becomes a failed result. A server that was found dead is started again by the next call."""
    try:
        async with asyncio.timeout(timeout):
            if not client.is_connected():
                await client.__aenter__()
            result = await client.call_tool_mcp(tool, arguments)
        texts, images = [], []
        for block in result.content:
            if block.type == "image":
                images.append(BinaryContent(base64.b64decode(block.data), media_type=block.mime_type))
            else:
                texts.append(block.text if block.type == "text" else block.model_dump_json(exclude_none=True))
        return ToolResult("\n".join(texts), result.is_error, tuple(images))
    except Exception as error:
        structlog.get_logger().warning("mcp_call_failed", tool=tool, error=type(error).__name__)
        code = error.code if isinstance(error, MCPError) else None
        # A remote server that has restarted refuses the old session, in words that differ between servers.
        may_have_restarted = not (
            isinstance(client.transport, StdioTransport)
            or isinstance(error, TimeoutError)
            or code == types.INVALID_PARAMS
        )
        if code == types.CONNECTION_CLOSED or may_have_restarted:
            with suppress(Exception):
                await client.close()
        return ToolResult(f"The tool failed: {_describe(error) or f'no answer in {timeout:g} s'}")


def _describe(error: Exception) -> str:
    """Without URLs and headers' values, which may hold a token."""
    text = re.sub(r"(?<=Illegal header value) .*", "", str(error))
    return re.sub(r"https?://[^\s']+", "(its URL)", text)
