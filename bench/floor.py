"""The least that a program can do and still check every signature and lose nothing.

    python floor.py store CHANNEL…    receive, verify, and commit together whatever one read brought
    python floor.py prompt CHANNEL…   receive, verify, commit as queued, commit as running, write to the agent
    python floor.py reply CHANNEL…    the same; then read the agent's answer, sign it, commit it and post it

It reads the gateway's variables, but shares no code with it, so tuning the gateway does not move the floor.
One thread does everything: a writer thread would only add CPU time and delay.
"""

import asyncio
import base64
import functools
import hashlib
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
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


def prompting(store: sqlite3.Connection, output: int = subprocess.DEVNULL) -> Handler:
    command = [os.environ["BUZZ_ACP_AGENT_COMMAND"], *os.environ["BUZZ_ACP_AGENT_ARGS"].split(",")]
    agent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, bufsize=0)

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


def replying(store: sqlite3.Connection) -> Handler:
    from_agent, output = os.pipe()
    url, http = os.environ["BUZZ_RELAY_URL"].replace("ws", "http", 1) + "/events", aiohttp.ClientSession()
    posting = set[asyncio.Task[None]]()

    async def post(text: str) -> None:
        body = encode(reply := signed(9, [["h", sys.argv[2]]], text))
        with store:
            store.execute(_INSERT, (reply.id, body))
        # The relay takes no request without this second signature.
        login = signed(27235, [["u", url], ["method", "POST"], ["payload", hashlib.sha256(body).hexdigest()]])
        headers = {"Authorization": f"Nostr {base64.b64encode(encode(login)).decode()}"}
        async with http.post(url, data=body, headers=headers) as response:
            await response.read()

    def read() -> None:
        chunk = msgspec.json.decode(os.read(from_agent, 65536).splitlines()[0])
        posting.add(task := asyncio.create_task(post(chunk["params"]["update"]["content"]["text"])))
        task.add_done_callback(posting.discard)

    asyncio.get_running_loop().add_reader(from_agent, read)
    return prompting(store, output)


@functools.cache
def own_key() -> tuple[coincurve.PrivateKey, str]:
    key = coincurve.PrivateKey(bytes.fromhex(os.environ["BUZZ_PRIVATE_KEY"]))
    return key, key.public_key_xonly.format().hex()


def signed(kind: int, tags: list[list[str]], text: str = "") -> Event:
    key, me = own_key()
    event = Event("", me, int(time.time()), kind, tags, text, "")
    digest = digest_of(event)
    event.id, event.sig = digest.hex(), key.sign_schnorr(digest).hex()
    return event


async def subscribe(socket: ClientConnection, url: str, channels: list[str]) -> None:
    _, challenge = msgspec.json.decode(await socket.recv())
    login = signed(22242, [["relay", url], ["challenge", challenge]])
    await socket.send(encode(["AUTH", login]), text=True)
    await socket.recv()
    for channel in channels:
        wanted = {"kinds": [9], "#h": [channel], "#p": [login.pubkey], "limit": 0}
        await socket.send(encode(["REQ", channel, wanted]), text=True)
        await socket.recv()


async def main(mode: str, *channels: str) -> None:
    modes: dict[str, Callable[[sqlite3.Connection], Handler]] = {
        "store": storing,
        "prompt": prompting,
        "reply": replying,
    }
    handle = modes[mode](open_store())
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
