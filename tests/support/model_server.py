#!/usr/bin/env python3
"""A scripted model provider, so that real ACP agents can run without an account.

Usage (standard library only; binds to loopback and prints its base URL):

    python model_server.py [--port 8900] [--log requests.jsonl]

It speaks Anthropic Messages (``/v1/messages``), OpenAI Responses (``/v1/responses``),
OpenAI Chat Completions (``/v1/chat/completions``) and Gemini (``:generateContent``,
``:streamGenerateContent``). Any API key is accepted. real_agents.py has the settings
that point each agent here.

The last directive found in the conversation's user text picks the reply:

    [[text]]               "The answer is 42." in several chunks (also the default)
    [[say WORDS]]          WORDS
    [[think]]              a reasoning block, then the answer
    [[empty]]              a finished reply without text
    [[length]]             text cut off by the output token limit
    [[slow N]]             N chunks, four a second
    [[drop]]               some text, then the connection is cut, every time
    [[drop once]]          the same, but the agent's second attempt succeeds
    [[tool NAME {JSON}]]   narration and a call of the offered tool whose name ends in
                           NAME (after a tool search, if the agent hides MCP tools behind
                           one); the answer follows once the tool's result is back.
                           "NAME {JSON} then NAME {JSON}" calls several in turn
    [[first NAME {JSON}]]  a long answer, that call, and then only "Done."
    [[error KIND]]         auth, forbidden, rate, quota, server, overloaded, context or
                           model: an HTTP error modelled on that provider's own
    [[error KIND N]]       fails N times for this prompt text, then answers

Requests that offer no tools are taken for the agent's housekeeping (titles, summaries)
and get a short text whatever the directive; Claude's safety classifier is told that all is
harmless, and its news of a background task gets "The task has ended." ``--log`` appends every request body, which
shows what really reached the model; headers are never logged. Error bodies are imitations,
not captures, and carry no ``retry-after`` or ``x-should-retry`` header.
"""

import argparse
import json
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

DIRECTIVE = re.compile(r"\[\[(text|say|think|empty|length|slow|drop|tool|first|error)\b ?(.*?)\]\]")
ANSWER = ["The answer ", "is ", "42."]
NARRATION = ["Let me ", "check that."]
LONG_ANSWER = " ".join(f"Finding {number} is that the cache was stale." for number in range(1, 11))
SEARCH_TOOLS = ("ToolSearch", "tool_search")
TOKENS_IN, TOKENS_OUT = 120, 12


@dataclass
class Tool:
    name: str
    namespace: str | None = None


@dataclass
class Reply:
    """What the model says, whatever the wire format."""

    chunks: list[str] = field(default_factory=lambda: list(ANSWER))
    thought: str = ""
    tool: Tool | None = None
    arguments: Json = field(default_factory=dict)
    delay: float = 0.0
    truncated: bool = False
    drop: bool = False
    error: str | None = None

    def stream(self) -> Iterator[str]:
        for chunk in self.chunks:
            yield chunk
            time.sleep(self.delay)
        if self.drop:
            time.sleep(0.3)
            raise ConnectionAbortedError

    @property
    def text(self) -> str:
        return "".join(self.chunks)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"


# Reading requests


def conversation(body: Json) -> list[Json]:
    items = body.get("messages") or body.get("input") or body.get("contents") or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def history(body: Json) -> Iterator[str | Tool]:
    """Yield the user's texts and the model's tool calls, in order."""
    for item in conversation(body):
        if item.get("type") in ("function_call", "tool_search_call"):
            yield Tool(item.get("name", "tool_search"))
        for call in item.get("tool_calls") or []:
            yield Tool(call["function"]["name"])
        content = item.get("content") or item.get("parts") or []
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
        for part in parts:
            if part.get("type") == "tool_use" or "functionCall" in part:
                yield Tool(part.get("functionCall", part)["name"])
            elif item.get("role") == "user" and "text" in part:
                yield part["text"]


def offered_tools(specs: list[Json], namespace: str | None = None) -> Iterator[Tool]:
    for spec in specs:
        if spec.get("type") == "namespace":
            yield from offered_tools(spec["tools"], spec["name"])
        elif "functionDeclarations" in spec:
            yield from offered_tools(spec["functionDeclarations"])
        elif spec.get("type") == "tool_search":
            yield Tool("tool_search")
        elif name := spec.get("function", spec).get("name"):
            yield Tool(name, namespace)


def choose_reply(body: Json, attempts: Counter[str]) -> Reply:
    # Codex lists tools inside the conversation too: those that a search found, or all of them.
    tools = [
        tool for holder in (body, *conversation(body)) for tool in offered_tools(holder.get("tools") or [])
    ]
    if not tools:
        return Reply(["<severity>0</severity>" if "<severity>" in json.dumps(body) else "Mock summary"])
    verb, rest, prompt = "text", "", ""
    called: list[str] = []
    for event in history(body):
        if isinstance(event, Tool):
            called.append(event.name)
        elif found := DIRECTIVE.findall(event):
            (verb, rest), prompt, called = found[-1], event, []
        elif "<task-notification>" in event:
            verb, rest = "say", "The task has ended."
    attempts[prompt] += 1
    word, _, tail = rest.partition(" ")
    match verb:
        case "say":
            return Reply([rest])
        case "think":
            return Reply(thought="Thinking it over.")
        case "empty":
            return Reply([])
        case "length":
            return Reply(["The answer was cut "], truncated=True)
        case "slow":
            return Reply([f"w{i} " for i in range(int(word or 40))], delay=0.25)
        case "drop" if word != "once" or attempts[prompt] == 1:
            return Reply(["Half an ", "answer "], drop=True)
        case "error" if not tail or attempts[prompt] <= int(tail):
            return Reply(error=word)
        case "tool":
            return next_call(rest, tools, called, list(NARRATION)) or Reply()
        case "first":
            return next_call(rest, tools, called, [LONG_ANSWER]) or Reply(["Done."])
    return Reply()


def next_call(calls: str, tools: list[Tool], called: list[str], words: list[str]) -> Reply | None:
    """The first of `calls` that has not been made."""
    for call in re.split(r"(?<=\}) then ", calls):
        name, _, arguments = call.partition(" ")
        if any(each.endswith(name) for each in called):
            continue
        # The shortest name wins, since "cancel_schedule" also ends in "schedule".
        for tool in sorted(tools, key=lambda tool: len(tool.name)):
            if tool.name.endswith(name):
                return Reply(words, tool=tool, arguments=json.loads(arguments or "{}"))
        for tool in tools:
            if tool.name in SEARCH_TOOLS and not (called and called[-1] in SEARCH_TOOLS):
                return Reply([], tool=tool, arguments={"query": name})
        return Reply([f"No tool named {name} was offered."])
    return None


# Errors: kind -> (HTTP status, the provider's code, message)

ANTHROPIC_ERRORS = {
    "auth": (401, "authentication_error", "invalid x-api-key"),
    "forbidden": (
        403,
        "permission_error",
        "Your API key does not have permission to use the specified resource.",
    ),
    "rate": (429, "rate_limit_error", "This request would exceed your organization's rate limit."),
    "quota": (400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API."),
    "server": (500, "api_error", "Internal server error"),
    "overloaded": (529, "overloaded_error", "Overloaded"),
    "context": (400, "invalid_request_error", "prompt is too long: 1250000 tokens > 1000000 maximum"),
    "model": (404, "not_found_error", "model: mock-model"),
}
OPENAI_ERRORS = {
    "auth": (401, "invalid_api_key", "Incorrect API key provided: dummy."),
    "forbidden": (403, "permission_denied", "You have insufficient permissions for this operation."),
    "rate": (429, "rate_limit_exceeded", "Rate limit reached for requests. Please try again in 1s."),
    "quota": (
        429,
        "insufficient_quota",
        "You exceeded your current quota, please check your plan and billing details.",
    ),
    "server": (500, "server_error", "The server had an error while processing your request."),
    "overloaded": (
        503,
        "server_is_overloaded",
        "The engine is currently overloaded, please try again later.",
    ),
    "context": (400, "context_length_exceeded", "Your input exceeds the context window of this model."),
    "model": (404, "model_not_found", "The model does not exist or you do not have access to it."),
}
GEMINI_ERRORS = {
    "auth": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
    "forbidden": (403, "PERMISSION_DENIED", "The caller does not have permission."),
    "rate": (429, "RESOURCE_EXHAUSTED", "Resource has been exhausted. Please retry in 1s."),
    "quota": (
        429,
        "RESOURCE_EXHAUSTED",
        "You exceeded your current quota, please check your plan and billing details.",
    ),
    "server": (500, "INTERNAL", "An internal error has occurred."),
    "overloaded": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
    "context": (
        400,
        "INVALID_ARGUMENT",
        "The input token count (1250000) exceeds the maximum number of tokens allowed.",
    ),
    "model": (404, "NOT_FOUND", "models/mock-model is not found."),
}


def error_response(api: str, kind: str) -> tuple[int, Json]:
    if api == "anthropic":
        status, code, message = ANTHROPIC_ERRORS[kind]
        return status, {"type": "error", "error": {"type": code, "message": message}}
    if api == "gemini":
        status, code, message = GEMINI_ERRORS[kind]
        error: Json = {"code": status, "status": code, "message": message}
        if kind == "quota":
            violations = [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]
            error["details"] = [
                {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": violations}
            ]
        return status, {"error": error}
    status, code, message = OPENAI_ERRORS[kind]
    category = code if status >= 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": category, "param": None, "code": code}}


# Anthropic Messages


def anthropic_whole(reply: Reply, model: str) -> Json:
    content: list[Json] = [{"type": "text", "text": reply.text}] if reply.chunks else []
    if reply.tool:
        content.append(
            {"type": "tool_use", "id": new_id("toolu"), "name": reply.tool.name, "input": reply.arguments}
        )
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": "tool_use" if reply.tool else "max_tokens" if reply.truncated else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT},
    }


def anthropic_stream(reply: Reply, model: str) -> Iterator[Json]:
    whole = anthropic_whole(reply, model)
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    blocks: list[tuple[Json, Iterator[Json]]] = []
    if reply.thought:
        thinking = [
            {"type": "thinking_delta", "thinking": reply.thought},
            {"type": "signature_delta", "signature": "c2ln"},
        ]
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, iter(thinking)))
    if reply.chunks:
        blocks.append(
            ({"type": "text", "text": ""}, ({"type": "text_delta", "text": c} for c in reply.stream()))
        )
    if reply.tool:
        arguments = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
        blocks.append((whole["content"][-1] | {"input": {}}, iter([arguments])))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": whole["usage"]}
    yield {"type": "message_stop"}


# OpenAI Responses


def responses_whole(reply: Reply, model: str) -> Json:
    output: list[Json] = []
    if reply.thought:
        output.append(
            {
                "type": "reasoning",
                "id": new_id("rs"),
                "summary": [{"type": "summary_text", "text": reply.thought}],
            }
        )
    if reply.chunks:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        phase = "commentary" if reply.tool else "final_answer"
        output.append(
            {"type": "message", "id": new_id("msg"), "role": "assistant", "phase": phase, "content": content}
        )
    if reply.tool and reply.tool.name == "tool_search":
        search = {
            "type": "tool_search_call",
            "id": new_id("tsc"),
            "call_id": new_id("call"),
            "execution": "client",
        }
        output.append(search | {"arguments": reply.arguments})
    elif reply.tool:
        call = {
            "type": "function_call",
            "id": new_id("fc"),
            "call_id": new_id("call"),
            "name": reply.tool.name,
        }
        namespace = {"namespace": reply.tool.namespace} if reply.tool.namespace else {}
        output.append(call | namespace | {"arguments": json.dumps(reply.arguments)})
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "incomplete" if reply.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "output": [item | {"status": "completed"} for item in output],
        "usage": {
            "input_tokens": TOKENS_IN,
            "output_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        },
    }


def responses_stream(reply: Reply, model: str) -> Iterator[Json]:
    whole = responses_whole(reply, model)
    yield {
        "type": "response.created",
        "response": whole | {"status": "in_progress", "output": [], "usage": None},
    }
    for index, item in enumerate(whole["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        blank = {key: type(item[key])() for key in ("content", "summary", "arguments") if key in item}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | blank}
        if item["type"] == "message":
            for chunk in reply.stream():
                yield {"type": "response.output_text.delta", "content_index": 0, "delta": chunk} | where
        elif item["type"] == "reasoning":
            yield {
                "type": "response.reasoning_summary_text.delta",
                "summary_index": 0,
                "delta": reply.thought,
            } | where
        elif item["type"] == "function_call":
            yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"]} | where
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{whole['status']}", "response": whole}


# OpenAI Chat Completions


def chat_whole(reply: Reply, model: str) -> Json:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.tool:
        function = {"name": reply.tool.name, "arguments": json.dumps(reply.arguments)}
        message["tool_calls"] = [{"index": 0, "id": new_id("call"), "type": "function", "function": function}]
    finish = "tool_calls" if reply.tool else "length" if reply.truncated else "stop"
    return {
        "id": new_id("chatcmpl"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": TOKENS_IN,
            "completion_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        },
    }


def chat_stream(reply: Reply, model: str) -> Iterator[Json]:
    whole = chat_whole(reply, model)
    choice = whole["choices"][0]

    def event(delta: Json, finish: str | None = None) -> Json:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return whole | {
            "object": "chat.completion.chunk",
            "choices": choices,
            "usage": whole["usage"] if finish else None,
        }

    yield event({"role": "assistant", "content": ""})
    if reply.thought:
        yield event({"reasoning_content": reply.thought})
    for chunk in reply.stream():
        yield event({"content": chunk})
    if reply.tool:
        yield event({"tool_calls": choice["message"]["tool_calls"]})
    yield event({}, choice["finish_reason"])


# Gemini


def gemini_whole(reply: Reply, model: str, with_text: bool = True) -> Json:
    parts: list[Json] = [{"text": reply.text if with_text else ""}]
    if reply.tool:
        parts.append({"functionCall": {"name": reply.tool.name, "args": reply.arguments}})
    finish = "MAX_TOKENS" if reply.truncated else "STOP"
    usage = {
        "promptTokenCount": TOKENS_IN,
        "candidatesTokenCount": TOKENS_OUT,
        "totalTokenCount": TOKENS_IN + TOKENS_OUT,
    }
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}


def gemini_stream(reply: Reply, model: str) -> Iterator[Json]:
    def event(part: Json) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": [part]}}]}

    if reply.thought:
        yield event({"text": reply.thought, "thought": True})
    for chunk in reply.stream():
        yield event({"text": chunk})
    yield gemini_whole(reply, model, with_text=False)


# HTTP

ROUTES = {
    "/messages": "anthropic",
    "/responses": "responses",
    "/chat/completions": "chat",
    "enerateContent": "gemini",
}
FORMATS: dict[str, tuple[Callable[[Reply, str], Json], Callable[[Reply, str], Iterator[Json]]]] = {
    "anthropic": (anthropic_whole, anthropic_stream),
    "responses": (responses_whole, responses_stream),
    "chat": (chat_whole, chat_stream),
    "gemini": (gemini_whole, gemini_stream),
}


class ModelServer(ThreadingHTTPServer):
    """``url`` is its base URL, and ``requests`` holds what arrived."""

    def __init__(self, port: int = 0, log: Path | None = None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Json] = []
        self.keys: set[str] = set()
        """Every key that a call of a model has carried."""
        self._log = log
        self._attempts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def reply_to(self, path: str, body: Json) -> Reply:
        with self._lock:
            reply = choose_reply(body, self._attempts)
            self.requests.append({"time": time.time(), "path": path, "body": body})
            if self._log:
                with self._log.open("a") as log:
                    print(json.dumps(self.requests[-1]), file=log)
        return reply


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: ModelServer

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):  # the agent hung up, or [[drop]] did
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0].endswith("/v1/models"):
            self.send_json(
                200, {"object": "list", "data": [{"id": "mock-model", "object": "model"}], "models": []}
            )
        else:
            self.send_json(404, {"error": {"message": "not found"}})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path = self.path.partition("?")[0]
        if path.endswith(("/count_tokens", ":countTokens")):
            return self.send_json(200, {"input_tokens": TOKENS_IN, "totalTokens": TOKENS_IN})
        api = next((api for suffix, api in ROUTES.items() if path.endswith(suffix)), None)
        if api is None:
            return self.send_json(404, {"error": {"message": "not found"}})
        offered = (self.headers.get(name) for name in ("x-api-key", "x-goog-api-key", "authorization"))
        self.server.keys.update(key.removeprefix("Bearer ") for key in offered if key)
        try:
            reply = self.server.reply_to(path, body)
            if reply.error:
                return self.send_json(*error_response(api, reply.error))
        except (KeyError, ValueError) as problem:
            return self.send_json(400, {"error": {"message": f"bad directive: {problem!r}"}})
        model = body.get("model") or path.rpartition("/")[2].partition(":")[0]
        whole, stream = FORMATS[api]
        if body.get("stream") or path.endswith(":streamGenerateContent"):
            return self.send_events(stream(reply, model), done_marker=api == "chat")
        list(reply.stream())  # as slow, or as broken, as the streamed form
        return self.send_json(200, whole(reply, model))

    def send_json(self, status: int, body: Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_events(self, events: Iterator[Json], done_marker: bool) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.send_chunk(f"{name}data: {json.dumps(event)}\n\n")
        if done_marker:
            self.send_chunk("data: [DONE]\n\n")
        self.send_chunk("")

    def send_chunk(self, text: str) -> None:
        data = text.encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))


@contextmanager
def running_model_server() -> Iterator[ModelServer]:
    """A server on a free port, in a thread of this process."""
    with ModelServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8900, help="0 picks a free port")
    parser.add_argument(
        "--log", type=Path, help="append each model request to this file, one JSON object a line"
    )
    args = parser.parse_args()
    with ModelServer(args.port, args.log) as server:
        print(server.url, flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
