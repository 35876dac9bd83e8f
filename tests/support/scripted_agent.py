#!/usr/bin/env -S python3 -I -S
"""An ACP agent that does what the prompt tells it to. It needs only the standard library.

By default it answers at once with "answered ID ID …", naming each `Event ID:` line of the prompt's current
events and of whatever was steered in. Directives in those events run in order; history is ignored. A prompt
with no event block is read whole.

    [[say TEXT]]               answer TEXT; several are joined by a line break
    [[only TEXT]]              answer TEXT in place of what the directives before it gave
    [[empty]]                  answer nothing
    [[long N]]                 answer N characters of numbered words, in paragraphs
    [[stop REASON]]            end with that stopReason
    [[wait FILE]]              go on once FILE exists; can be cancelled and steered meanwhile
    [[hang]]                   stay silent until cancelled
    [[deaf]]                   stop reading, so that a cancel is not heard either
    [[crash]]                  exit with status 3
    [[error KIND]]             fail as Claude does: auth, model, quota, context, image, size or server
    [[error quota RESET]]      RESET is seconds from now, a Unix time, or words such as "3:10am (UTC)"
    [[error KIND until FILE]]  fail only while FILE does not exist
    [[ask TITLE]]              ask for permission, and answer "allowed" or "denied"
    [[choose A, B]]            ask which, as an elicitation, and answer "chose A" or "declined"
    [[background FILE]]        end the turn with work in the background. Once FILE exists, the directives
                               after this one run with no prompt open
    [[tool NAME {JSON}]]       call the session's first stdio MCP server, and answer with the result
    [[usage TOKENS USD]]       report this much for the turn
    [[dump]] or [[dump FILE]]  write {"pid", "uid", "cwd", "argv", "env", "received"} as JSON to FILE, or to
                               dump-PID.json in the working directory, and answer with its path
    [[spawn]]                  leave a detached grandchild behind, and answer "spawned PID"
    [[sh COMMAND]]             run a shell command in the session's folder, and answer with its output

    SCRIPTED_LOG=FILE          append {"pid", "time", "message"} for every message received, one a line
    SCRIPTED_STEERING=1        offer `_session/steering`; with `goose`, goose's transport instead
    SCRIPTED_RESUME=1          offer to resume any session; with `load`, to load it, replaying an old answer
    SCRIPTED_IMAGES=1          take images and embedded resources
    SCRIPTED_START_GATE=FILE   answer `initialize` only once FILE exists
    SCRIPTED_FAIL="KIND FILE"  fail every prompt while FILE exists; with KIND alone, always
    SCRIPTED_REPLY=TEXT        answer TEXT in place of "answered …"
    SCRIPTED_SYSTEM_PROMPT=0   offer no system prompt, so that instructions must come in the prompt
    SCRIPTED_CLOSE=0           do not offer to close sessions; with `idle`, answer only between turns

It offers the models `small` (the default) and `large`, the efforts `low` and `high`, and every mode.
"""

import itertools
import json
import os
import re
import sys
import threading
import time

DIRECTIVE = re.compile(
    r"\[\[(say|only|empty|long|stop|wait|hang|deaf|crash|error|ask|choose|background|tool|usage|dump|spawn|sh)\b"
    r" ?(.*?)\]\](?!\])",
    re.S,
)
EVENT_BLOCK = re.compile(r"^<(buzz-events?|new-[\w-]+)\b[^>]*>(.*?)</\1>", re.S | re.M)
HISTORY_BLOCK = re.compile(r"^<((?:thread|conversation)-context)\b[^>]*>.*?</\1>", re.S | re.M)
EVENT_ID = re.compile(r"^Event ID: ([0-9a-f]+)", re.M)
ERRORS = {
    "auth": ("authentication_failed", "API Error: 401 Invalid API key"),
    "model": ("model_not_found", "There's an issue with the selected model"),
    "quota": ("rate_limit", "You've hit your session limit"),
    "context": ("invalid_request", "Prompt is too long"),
    "image": ("invalid_request", "API Error: 400 image dimensions exceed max allowed size: 8000 pixels"),
    "size": ("invalid_request", "API Error: 413 request_too_large"),
    "server": ("server_error", "API Error: 500 Internal server error"),
}
CHOICES = {
    "model": ["small", "large"],
    "thought_level": ["low", "high"],
    "mode": ["default", "auto", "acceptEdits", "bypassPermissions", "dontAsk", "plan"],
}

numbers = itertools.count(1)
output_lock = threading.Lock()
turn_lock = threading.Lock()
deaf = threading.Event()
sessions = {}
replies = {}
received = []


class Refusal(Exception):
    """Its arguments are a JSON-RPC error's code, message and data."""


class TurnCancelled(Exception):
    pass


def switch(name, default=""):
    value = os.environ.get(f"SCRIPTED_{name}", default)
    return "" if value == "0" else value


def exists(path):
    return os.access(path, os.F_OK)


def write_file(path, text, flag):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flag, 0o666)
    os.write(descriptor, text.encode())
    os.close(descriptor)


def send(**message):
    with output_lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def refuse(request_id, refusal):
    send(id=request_id, error=dict(zip(("code", "message", "data"), refusal.args, strict=False)))


def provider_error(words):
    kind, _, reset = words.partition(" ")
    label, message = ERRORS[kind]
    if re.fullmatch(r"[\d.]+", reset):
        message += f" · resets in {float(reset) - (time.time() if float(reset) > 1e9 else 0):.3f}s"
    elif reset:
        message += f" · resets {reset.removeprefix('resets ')}"
    return Refusal(-32603, f"Internal error: {message}", {"errorKind": label})


class Session:
    def __init__(self, session_id, params):
        self.id = session_id
        self.cwd = params.get("cwd")
        self.servers = [server for server in params.get("mcpServers", []) if "command" in server]
        self.chosen = {category: values[0] for category, values in CHOICES.items()}
        self.cost = 0.0
        self.turn = None
        self.mcp = None
        sessions[session_id] = self

    def update(self, kind, **fields):
        send(
            method="session/update",
            params={"sessionId": self.id, "update": {"sessionUpdate": kind, **fields}},
        )

    def say(self, text):
        self.update(
            "agent_message_chunk", content={"type": "text", "text": text}, messageId=f"m{next(numbers)}"
        )

    def report_cost(self):
        self.update("usage_update", used=0, size=1000, cost={"amount": self.cost, "currency": "USD"})

    def config(self):
        options = [
            {"id": name, "name": name, "category": name, "type": "select", "currentValue": self.chosen[name]}
            | {"options": [{"value": value, "name": value} for value in values]}
            for name, values in CHOICES.items()
        ]
        return {"configOptions": options}

    def call_mcp(self, method, params):
        if self.mcp is None:
            self.start_mcp()
        request_id = next(numbers)
        self.tell_mcp(id=request_id, method=method, params=params)
        for line in self.mcp.stdout:
            if (reply := json.loads(line)).get("id") == request_id and "method" not in reply:
                return reply
        return {"error": {"message": "the MCP server exited"}}

    def tell_mcp(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.mcp.stdin, flush=True)

    def start_mcp(self):
        from subprocess import PIPE, Popen  # Slow to import, and seldom needed.

        server = self.servers[0]
        env = os.environ | {variable["name"]: variable["value"] for variable in server.get("env", [])}
        argv = [server["command"], *server.get("args", [])]
        self.mcp = Popen(argv, env=env, stdin=PIPE, stdout=PIPE, encoding="utf-8")
        client = {"name": "scripted-agent", "version": "1"}
        self.call_mcp(
            "initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        )
        self.tell_mcp(method="notifications/initialized")


class Turn:
    def __init__(self, session, request_id):
        self.session = session
        self.request_id = request_id
        self.event_ids = []
        self.directives = []
        self.said = []
        self.result = {"stopReason": "end_turn"}
        self.cancelled = threading.Event()
        self.late = None

    def hear(self, blocks):
        text = HISTORY_BLOCK.sub("", "\n".join(block.get("text", "") for block in blocks))
        text = "\n".join(body for _, body in EVENT_BLOCK.findall(text)) or text
        self.event_ids += EVENT_ID.findall(text)
        for verb, rest in DIRECTIVE.findall(text):
            rest = re.sub(r"\n[ \t]+", "\n", rest)
            self.directives.append(
                (verb, rest.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"))
            )

    def run(self):
        try:
            self.follow_directives()
        except TurnCancelled:
            self.session.turn = None
            send(id=self.request_id, result={"stopReason": "cancelled"})
        except Exception as error:
            self.session.turn = None
            refuse(self.request_id, error if isinstance(error, Refusal) else Refusal(-32603, repr(error)))

    def follow_directives(self):
        if switch("STEERING") == "goose":
            self.session.update(
                "session_info_update", _meta={"goose": {"activeRunId": f"run{self.request_id}"}}
            )
        kind, _, path = switch("FAIL").partition(" ")
        if kind and (not path or exists(path)):
            raise provider_error(kind)
        while True:
            with turn_lock:  # A steer is either followed or refused.
                if not self.directives:
                    return self.finish()
                verb, rest = self.directives.pop(0)
            getattr(self, f"do_{verb}")(rest)

    def finish(self):
        default = switch("REPLY") or " ".join(["answered", *dict.fromkeys(self.event_ids)])
        if answer := "\n".join(self.said) if self.said else default:
            self.session.say(answer)
        self.session.turn = None
        send(id=self.request_id, result=self.result)
        if self.late:
            threading.Thread(target=self.late.follow_directives, daemon=True).start()

    def wait_until(self, condition):
        while not self.cancelled.is_set():
            if condition():
                return
            self.cancelled.wait(0.01)
        raise TurnCancelled

    def do_say(self, text):
        self.said.append(text)

    def do_only(self, text):
        self.said = [text]

    def do_empty(self, _):
        self.said.append("")

    def do_long(self, length):
        words = (f"w{n}" + (" " if n % 50 else "\n\n") for n in range(1, int(length) // 3 + 2))
        self.said.append("".join(words)[: int(length) - 1] + ".")

    def do_stop(self, reason):
        self.result["stopReason"] = reason

    def do_wait(self, path):
        self.wait_until(lambda: exists(path))

    def do_hang(self, _):
        self.cancelled.wait()
        raise TurnCancelled

    def do_deaf(self, _):
        deaf.set()
        threading.Event().wait()

    def do_crash(self, _):
        print("scripted crash", file=sys.stderr, flush=True)
        os._exit(3)

    def do_error(self, words):
        words, _, path = words.partition(" until ")
        if not (path and exists(path)):
            raise provider_error(words)

    def do_ask(self, title):
        request_id = next(numbers)
        call = {"toolCallId": f"call{request_id}"}
        self.session.update("tool_call", **call, title=title, status="pending", rawInput={"command": title})
        options = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
        params = {"sessionId": self.session.id, "toolCall": call, "options": options}
        send(id=request_id, method="session/request_permission", params=params)
        self.wait_until(lambda: request_id in replies)
        allowed = replies.pop(request_id).get("outcome", {}).get("optionId") == "allow_once"
        self.session.update("tool_call_update", **call, status="completed" if allowed else "failed")
        self.said.append("allowed" if allowed else "denied")

    def do_choose(self, words):
        request_id = next(numbers)
        schema = {"properties": {"choice": {"type": "string", "title": "Which?", "enum": words.split(", ")}}}
        params = {
            "sessionId": self.session.id,
            "mode": "form",
            "message": "Which?",
            "requestedSchema": schema,
        }
        send(id=request_id, method="elicitation/create", params=params)
        self.wait_until(lambda: request_id in replies)
        choice = replies.pop(request_id).get("content", {}).get("choice")
        self.said.append(f"chose {choice}" if choice else "declined")

    def do_background(self, path):
        work = {"run_in_background": True, "description": "the build"}
        self.session.update(
            "tool_call", toolCallId=f"call{next(numbers)}", title="build", status="completed", rawInput=work
        )
        self.late = LateTurn(self.session, None)
        self.late.event_ids = self.event_ids
        self.late.directives, self.directives = [("wait", path), *self.directives], []

    def do_tool(self, words):
        name, _, arguments = words.partition(" ")
        params = {"name": name, "arguments": json.loads(arguments or "{}", strict=False)}
        call = {"toolCallId": f"call{next(numbers)}"}
        self.session.update(
            "tool_call", **call, title=name, status="in_progress", rawInput=params["arguments"]
        )
        reply = self.session.call_mcp("tools/call", params)
        result = reply.get("result") or {"isError": True, "content": [{"text": reply["error"]["message"]}]}
        self.session.update(
            "tool_call_update", **call, status="failed" if result.get("isError") else "completed"
        )
        self.said.append("\n".join(block.get("text", "") for block in result["content"]))

    def do_usage(self, words):
        tokens, _, dollars = words.partition(" ")
        self.result["usage"] = {"inputTokens": int(tokens), "outputTokens": 0, "totalTokens": int(tokens)}
        self.session.cost += float(dollars or 0)
        self.session.report_cost()

    def do_dump(self, path):
        from pathlib import Path

        file = Path(path or f"dump-{os.getpid()}.json").absolute()
        process = {"pid": os.getpid(), "uid": os.getuid(), "cwd": str(Path.cwd()), "argv": sys.argv}
        file.write_text(json.dumps(process | {"env": dict(os.environ), "received": received}))
        self.said.append(str(file))

    def do_sh(self, command):
        from subprocess import PIPE, STDOUT, run

        done = run(command, shell=True, cwd=self.session.cwd, input="", stdout=PIPE, stderr=STDOUT, text=True)
        self.said.append(done.stdout.strip() or f"status {done.returncode}")

    def do_spawn(self, _):
        from subprocess import check_output

        script = "sleep 600 </dev/null >/dev/null 2>&1 & echo $!"
        self.said.append(f"spawned {int(check_output(['/bin/sh', '-c', script], start_new_session=True))}")


class LateTurn(Turn):
    def finish(self):
        self.session.say("\n".join(self.said) or " ".join(["finished", *self.event_ids]))
        self.session.update("session_info_update", _meta={"codex": {"threadStatus": {"type": "idle"}}})


def initialize():
    while switch("START_GATE") and not exists(switch("START_GATE")):
        time.sleep(0.01)
    offers = {
        "close": switch("CLOSE", "1"),
        "systemPrompt": switch("SYSTEM_PROMPT", "1"),
        "resume": switch("RESUME") not in ("", "load"),
    }
    return {
        "protocolVersion": 1,
        "agentInfo": {"name": "scripted-agent", "version": "1"},
        "authMethods": [{"id": "scripted-login", "name": "Scripted login"}],
        "agentCapabilities": {
            "loadSession": switch("RESUME") == "load",
            "promptCapabilities": dict.fromkeys(("image", "embeddedContext"), bool(switch("IMAGES"))),
            "sessionCapabilities": {name: {} for name, offered in offers.items() if offered},
        },
        "_meta": {"steering": {"supported": switch("STEERING") not in ("", "goose")}},
    }


def steer(session, method, params):
    turn = session.turn
    if turn is None:
        if method != "_session/steering":
            raise Refusal(-32602, "no active run")
        return {"outcome": "promptRequired"}
    turn.hear(params["prompt"])
    return {"outcome": "injected"} if method == "_session/steering" else {}


def answer(request_id, method, params):
    """The result of a request, or None if it is sent later."""
    if method in ("initialize", "authenticate"):
        return initialize() if method == "initialize" else {}
    if method == "session/new":
        session = Session(f"session-{os.getpid()}-{next(numbers)}", params)
        return {"sessionId": session.id} | session.config()
    if method in ("session/resume", "session/load") and switch("RESUME"):
        session = Session(params["sessionId"], params)
        if method == "session/load":
            session.say("an old answer, replayed")
        session.report_cost()
        return session.config()
    if (session := sessions.get(params.get("sessionId"))) is None:
        raise Refusal(-32002, "Session not found")
    if method == "session/prompt":
        session.turn = turn = Turn(session, request_id)
        turn.hear(params["prompt"])
        if ("deaf", "") in turn.directives[:1]:
            deaf.set()
        return threading.Thread(target=turn.run, daemon=True).start()
    if method in ("_session/steering", "_goose/unstable/session/steer") and switch("STEERING"):
        with turn_lock:
            return send(id=request_id, result=steer(session, method, params))
    if method == "session/set_config_option":
        session.chosen[params["configId"]] = params["value"]
        return session.config()
    if method == "session/close":
        if sessions.pop(session.id).mcp:
            session.mcp.terminate()
            session.mcp.wait()
        if switch("CLOSE") == "idle":
            return threading.Thread(target=answer_when_idle, args=[request_id], daemon=True).start()
        return {}
    raise Refusal(-32601, "Method not found")


def answer_when_idle(request_id):
    while any(session.turn for session in list(sessions.values())):
        time.sleep(0.01)
    send(id=request_id, result={})


def handle(message):
    method, params = message.get("method"), message.get("params", {})
    if method is None:
        replies[message["id"]] = message.get("result", {})
    elif "id" in message:
        try:
            if (result := answer(message["id"], method, params)) is not None:
                send(id=message["id"], result=result)
        except Refusal as refusal:
            refuse(message["id"], refusal)
    elif method == "session/cancel" and (turn := getattr(sessions.get(params["sessionId"]), "turn", None)):
        turn.cancelled.set()


def main():
    for line in sys.stdin.buffer:
        message = json.loads(line)
        received.append(message)
        if path := switch("LOG"):
            entry = {"pid": os.getpid(), "time": time.time(), "message": message}
            write_file(path, json.dumps(entry) + "\n", os.O_APPEND)
        handle(message)
        if deaf.is_set():
            threading.Event().wait()
    os._exit(0)


if __name__ == "__main__":
    main()
