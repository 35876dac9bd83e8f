"""An MCP server that starts in milliseconds. With OBJECTIONS set it has hooks, and objects that often."""

import json
import os
import sys

objections = int(os.environ.get("OBJECTIONS", 0))
names = ["echo", "fail", "env", "pid", "picture", "die", "hang"]
names += ["_Stop", "_PostCompact"] if "OBJECTIONS" in os.environ else []


def run(name, arguments):
    global objections
    if name == "die":
        sys.exit(1)
    if name == "hang" or (name == "_Stop" and objections == -1):
        return None
    if name == "picture":
        return {"content": [{"type": "image", "data": "cGljdHVyZQ==", "mimeType": "image/png"}]}
    words = {
        "echo": arguments.get("text", "") * arguments.get("times", 1),
        "fail": "The disk is full.",
        "env": json.dumps(dict(os.environ)),
        "pid": str(os.getpid()),
        "_Stop": "Chores remain." if objections > 0 else " ",
        "_PostCompact": "Todo: water the plants.",
    }[name]
    if name == "_Stop" and objections:
        objections -= 1
    return {"content": [{"type": "text", "text": words}], "isError": name == "fail"}


for line in sys.stdin:
    request = json.loads(line)
    method, params, result = request["method"], request.get("params", {}), None
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "quick", "version": "1"}}
        result = {"protocolVersion": params["protocolVersion"], **about}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}
    elif method == "tools/call":
        result = run(params["name"], params.get("arguments", {}))
    if result:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
