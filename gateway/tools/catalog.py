"""The tools by name: listing them and running one, in MCP's shapes."""

import asyncio
import functools

import msgspec
import structlog

from gateway.acp.jsonrpc import Json
from gateway.model.text import encodable, one_line
from gateway.nostr.event import encode_json
from gateway.relay.errors import RelayError
from gateway.store.errors import LeaseLost
from gateway.tools import documents, downloading, pull_requests, reading, scheduling, uploading, writing
from gateway.tools.call import LIMITED, Call
from gateway.tools.errors import ToolError
from gateway.tools.tool import Tool

log = structlog.get_logger()

TOOLS: dict[str, type[Tool]] = {
    "send_message": writing.SendMessage,
    "send_direct_message": writing.SendDirectMessage,
    "read_thread": reading.ReadThread,
    "read_channel": reading.ReadChannel,
    "search_messages": reading.SearchMessages,
    "list_mentions": reading.ListMentions,
    "list_channels": reading.ListChannels,
    "list_members": reading.ListMembers,
    "react": writing.React,
    "edit_message": writing.EditMessage,
    "delete_message": writing.DeleteMessage,
    "upload_file": uploading.UploadFile,
    "download_file": downloading.DownloadFile,
    "open_pull_request": pull_requests.OpenPullRequest,
    "read_memory": documents.ReadMemory,
    "write_memory": documents.WriteMemory,
    "read_canvas": documents.ReadCanvas,
    "schedule": scheduling.SetSchedule,
    "list_schedules": scheduling.ListSchedules,
    "cancel_schedule": scheduling.CancelSchedule,
}
_READ_SECONDS = 45


@functools.cache
def listing() -> list[Json]:
    return [_describe(name, tool) for name, tool in TOOLS.items()]


def failure(text: str) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": True}


async def run_tool(name: str, arguments: object, call: Call) -> Json:
    try:
        result = await _run(_parse(name, arguments), call)
    except ToolError as error:
        log.info("tool_refused", tool=name, turn=call.scope.turn)
        return failure(str(error))
    except RelayError as error:
        log.warning("tool_failed", tool=name, turn=call.scope.turn, reason=str(error))
        return failure(f"The relay could not do this, and nothing was posted: {error}")
    except LeaseLost:
        return failure("Another gateway has taken this agent over, so this turn is ending.")
    log.info("tool_called", tool=name, turn=call.scope.turn)
    return {"content": [{"type": "text", "text": encode_json(result).decode()}], "isError": False}


async def _run(tool: Tool, call: Call) -> Json:
    if not tool.read_only:
        return await tool.run(call)
    was_trusted = call.scope.trusted
    try:
        async with asyncio.timeout(_READ_SECONDS):
            result = await tool.run(call)
    except TimeoutError:
        raise ToolError("The relay is slow, or you are reading too fast. Try again in a minute.") from None
    if call.trusted != was_trusted:
        raise ToolError(f"{LIMITED}, which arrived during this call. Call again for what you may still read.")
    return result


def _parse(name: str, arguments: object) -> Tool:
    if isinstance(arguments, dict):
        # Models send null for "not given", and their JSON can hold lone surrogates.
        arguments = {_whole(key): _whole(value) for key, value in arguments.items() if value is not None}
    try:
        return msgspec.convert({} if arguments is None else arguments, TOOLS[name], strict=False)
    except msgspec.ValidationError as error:
        fields = ", ".join(TOOLS[name].__struct_fields__) or "none"
        raise ToolError(f"Bad arguments: {one_line(str(error), 200)}. Fields of {name}: {fields}.") from None


def _whole(value: object) -> object:
    return encodable(value) if isinstance(value, str) else value


def _describe(name: str, tool: type[Tool]) -> Json:
    schema = msgspec.json.schema(tool)["$defs"][tool.__name__]
    del schema["title"]
    return {
        "name": name,
        "description": " ".join(schema.pop("description").split()),
        "inputSchema": schema,
        "annotations": {"readOnlyHint": tool.read_only},
    }
