"""A server on the official MCP SDK, with a tool that never ends and logs what happens to it."""

import asyncio
import os
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("sdk")


@server.tool()
async def wait() -> str:
    log = Path(os.environ["LOG"])
    log.write_text("started")
    try:
        return await asyncio.Future()
    except asyncio.CancelledError:
        log.write_text("cancelled")
        raise


server.run()
