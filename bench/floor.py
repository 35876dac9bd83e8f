"""The least that a program can do and still check every signature and lose nothing.

    python floor.py store CHANNEL…    receive, verify, and commit together whatever one read brought
    python floor.py prompt CHANNEL…   receive, verify, commit as queued, commit as running, write to the agent

It reads the gateway's variables, but shares no code with it, so tuning the gateway does not move the floor.
One thread does everything: a writer thread would only add CPU time and delay.
"""

import asyncio
import hashlib
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import coincurve
import msgspec
from websockets.asyncio.client import ClientConnection, connect

encode = msgspec.json.Encoder().encode
_INSERT = "INSERT INTO inbox (event_id, event, state) VALUES (?, ?, 'queued') ON CONFLICT DO NOTHING"


class Event(msgspec.Struct, gc=False):
    id: str
    pubkey: str
    created_at: int
    kind: int
    tags: list[list[str]]
    content: str
    sig: str


Handler = Callable[[Event, bytes], None]


def digest_of(event: Event) -> bytes:
    signed = (0, event.pubkey, event.created_at, event.kind, event.tags, event.content)
    return hashlib.sha256(encode(signed)).digest()


def is_genuine(event: Event) -> bool:
    digest, key, signature = digest_of(event), bytes.fromhex(event.pubkey), bytes.fromhex(event.sig)
    is_sound = digest.hex() == event.id and len(key) == 32 and len(signature) == 64
    return is_sound and coincurve.PublicKeyXOnly(key).verify(signature, digest)


def open_store() -> sqlite3.Connection:
    store = sqlite3.connect(Path(os.environ["BUZZ_GATEWAY_DATA_DIR"], "floor.db"))
    store.execute("PRAGMA journal_mode = WAL")
    store.execute("PRAGMA synchronous = FULL")
    store.execute(
        "CREATE TABLE inbox (seq INTEGER PRIMARY KEY, event_id TEXT UNIQUE, event BLOB, state TEXT)"
    )
    return store


def storing(store: sqlite3.Connection) -> Handler:
    waiting: list[tuple[str, bytes]] = []
    loop = asyncio.get_running_loop()

    def commit() -> None:
        with store:
            store.executemany(_INSERT, waiting)
        waiting.clear()

    def handle(event: Event, frame: bytes) -> None:
        if not waiting:
            # Receiving yields to the loop only once every frame that has been read is handled.
            loop.call_soon(commit)
        waiting.append((event.id, frame))

    return handle


def prompting(store: sqlite3.Connection) -> Handler:
    command = [os.environ["BUZZ_ACP_AGENT_COMMAND"], *os.environ["BUZZ_ACP_AGENT_ARGS"].split(",")]
    agent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)

    def handle(event: Event, frame: bytes) -> None:
        with store:
            seq = store.execute(_INSERT, (event.id, frame)).lastrowid
        with store:
            store.execute("UPDATE inbox SET state = 'running' WHERE seq = ?", (seq,))
        text = f"Event ID: {event.id}\n{event.content}"
        params = {"sessionId": "floor", "prompt": [{"type": "text", "text": text}]}
        assert agent.stdin
        agent.stdin.write(encode({"id": seq, "method": "session/prompt", "params": params}) + b"\n")

    return handle


async def subscribe(socket: ClientConnection, url: str, channels: list[str]) -> None:
    key = coincurve.PrivateKey(bytes.fromhex(os.environ["BUZZ_PRIVATE_KEY"]))
    me = key.public_key_xonly.format().hex()
    _, challenge = msgspec.json.decode(await socket.recv())
    login = Event("", me, int(time.time()), 22242, [["relay", url], ["challenge", challenge]], "", "")
    login.id, login.sig = digest_of(login).hex(), key.sign_schnorr(digest_of(login)).hex()
    await socket.send(encode(["AUTH", login]), text=True)
    await socket.recv()
    for channel in channels:
        wanted = {"kinds": [9], "#h": [channel], "#p": [me], "limit": 0}
        await socket.send(encode(["REQ", channel, wanted]), text=True)
        await socket.recv()


async def main(mode: str, *channels: str) -> None:
    handle = {"store": storing, "prompt": prompting}[mode](open_store())
    decode = msgspec.json.Decoder(tuple[str, str, Event]).decode
    url = os.environ["BUZZ_RELAY_URL"]
    async with connect(url, compression=None, max_queue=None, proxy=None) as socket:
        await subscribe(socket, url, list(channels))
        while True:
            frame = await socket.recv(decode=False)
            if is_genuine(event := decode(frame)[2]):
                handle(event, frame)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
