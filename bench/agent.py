"""An ACP agent that answers at once, and notes on the monotonic clock when each prompt came.

Run as: python -I -S agent.py FOLDER. It appends `prompt|done TIME EVENT_ID…` to FOLDER/stamps, and obeys
these files in FOLDER:

    hold-start   do not answer `initialize` while it exists
    hold-turn    do not end a turn while it exists
    slow         take 20 ms over each turn
    crash        remove it, and exit in the next turn

A prompt that holds `[[crash]]` always makes it exit. With `[[schedule]]` it sets a one-off, and with `[[late]]` it says
more after its turn.
"""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

_EVENT_ID = re.compile(r"Event ID: ([0-9a-f]{64})")
_GREETING = {
    "protocolVersion": 1,
    "agentInfo": {"name": "instant-agent", "version": "1"},
    "agentCapabilities": {"sessionCapabilities": {"close": {}}},
}
_tool_variables: dict[str, dict[str, str]] = {}


def _send(*messages: dict[str, Any]) -> None:
    sys.stdout.write("".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages))
    sys.stdout.flush()


def _wait_while(flag: Path) -> None:
    parent = os.getppid()
    while flag.exists():
        time.sleep(0.05)
        if os.getppid() != parent:
            sys.exit()


def _turn(folder: Path, stamps: int, request: dict[str, Any], line: str, arrived: float) -> None:
    ids = " ".join(dict.fromkeys(_EVENT_ID.findall(line)))
    # Earlier messages come first in a prompt, and what they asked for has been done.
    newest = line.rpartition("Event ID: ")[2]
    os.write(stamps, f"prompt {arrived} {ids}\n".encode())
    if "[[crash]]" in line or (folder / "crash").exists():
        (folder / "crash").unlink(missing_ok=True)
        sys.exit(3)
    _wait_while(folder / "hold-turn")
    if (folder / "slow").exists():
        time.sleep(0.02)
    if "[[schedule]]" in newest:
        # A call on the worker's own connection is refused while a late turn is open in another channel.
        os.environ.update(_tool_variables[request["params"]["sessionId"]])
        os.system("buzz-agent-command schedule --text again --in-seconds 2 >/dev/null")
    ended = time.monotonic()
    _send(_saying(request, f"answered {ids}"), {"id": request["id"], "result": {"stopReason": "end_turn"}})
    # Not reached if the caller has died, because writing to its pipe fails.
    os.write(stamps, f"done {ended} {ids}\n".encode())
    if "[[late]]" in newest:
        time.sleep(0.1)
        _send(_saying(request, f"finished {ids}"))


def _saying(request: dict[str, Any], text: str) -> dict[str, Any]:
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    return {
        "method": "session/update",
        "params": {"sessionId": request["params"]["sessionId"], "update": update},
    }


def main(folder: Path) -> None:
    stamps = os.open(folder / "stamps", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    for line in sys.stdin:
        arrived = time.monotonic()
        request = json.loads(line)
        match request.get("method") if "id" in request else None:
            case "session/prompt":
                _turn(folder, stamps, request, line, arrived)
            case "initialize":
                _wait_while(folder / "hold-start")
                _send({"id": request["id"], "result": _GREETING})
            case "session/new":
                session, servers = os.urandom(8).hex(), request["params"]["mcpServers"]
                _tool_variables[session] = {
                    each["name"]: each["value"] for server in servers for each in server["env"]
                }
                _send({"id": request["id"], "result": {"sessionId": session}})
            case "session/close":
                _send({"id": request["id"], "result": {}})
            case str():
                _send({"id": request["id"], "error": {"code": -32601, "message": "Method not found"}})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
