import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.acp import jsonrpc
from gateway.acp.jsonrpc import ConnectionClosed, Peer, RpcError


class OtherSide:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def send(self, *messages):
        self.writer.write(b"".join(json.dumps(message).encode() + b"\n" for message in messages))

    async def receive(self):
        return json.loads(await self.reader.readline())


@asynccontextmanager
async def connected(**handlers):
    ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    peer = Peer(*ours, **handlers)
    running = asyncio.create_task(peer.run())
    yield peer, OtherSide(*theirs)
    peer.close()
    theirs[1].transport.abort()
    await running


async def serve(method, params):
    if method == "refuse":
        raise RpcError(7, "No", {"why": "because"})
    if method == "hang":
        await asyncio.Event().wait()
    return {"echo": params} if method == "echo" else {"bug": object()}


async def test_replies_and_notifications_are_seen_in_wire_order():
    seen = []
    async with connected(on_notification=lambda method, _: seen.append(method)) as (peer, other):
        reply = peer.request("ask", {}, on_reply=lambda: seen.append("reply"))
        other.send(
            {"method": "before"}, {"id": (await other.receive())["id"], "result": 1}, {"method": "after"}
        )

        assert await reply == 1
        assert seen == ["before", "reply", "after"]


async def test_requests_are_served_side_by_side_and_a_bug_is_an_internal_error():
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    async with connected(on_request=serve) as (_, other):
        other.send(
            *({"id": name, "method": name, "params": {"a": 1}} for name in ("hang", "echo", "refuse", "bug"))
        )

        assert await other.receive() == {"jsonrpc": "2.0", "id": "echo", "result": {"echo": {"a": 1}}}
        assert (await other.receive())["error"] == {"code": 7, "message": "No", "data": {"why": "because"}}
        assert (await other.receive())["error"] == {"code": -32603, "message": "Internal error"}
        assert len(faults) == 1


@pytest.mark.parametrize(("reply", "next_id"), [(True, 1), (False, 3)])
async def test_a_withdrawn_request_is_cancelled(reply, next_id):
    async with connected(on_request=serve) as (peer, other):
        other.send({"id": 1, "method": "hang"}, {"id": 2, "method": "echo"})
        await other.receive()
        peer.cancel_request(1, reply=reply)
        other.send({"id": 3, "method": "echo"})

        assert (await other.receive())["id"] == next_id


async def test_a_flood_of_requests_is_refused_past_the_limit():
    async with connected(on_request=serve) as (_, other):
        other.send(*({"id": n, "method": "hang"} for n in range(jsonrpc.OPEN_REQUEST_LIMIT + 1)))

        assert (await other.receive())["id"] == jsonrpc.OPEN_REQUEST_LIMIT


async def test_the_end_of_input_fails_open_and_later_requests():
    async with connected() as (peer, other):
        reply = peer.request("ask", {})
        other.writer.close()

        for request in (lambda: reply, lambda: peer.request("ask", {})):
            with pytest.raises(ConnectionClosed):
                await request()


async def test_a_line_at_the_limit_is_read_and_a_longer_one_ends_the_connection():
    async with connected() as (peer, other):
        fitting, overlong = peer.request("ask", {}), peer.request("ask", {})
        other.writer.write(b'{"id":0,"result":1}'.ljust(jsonrpc.LINE_LIMIT) + b"\n")
        other.writer.write(b" " * (jsonrpc.LINE_LIMIT + 1))

        assert await fitting == 1
        with pytest.raises(ConnectionClosed, match="10,000,000 bytes"):
            await overlong


async def test_a_side_that_does_not_read_is_still_heard_until_too_much_is_unsent(monkeypatch):
    monkeypatch.setattr(jsonrpc, "UNSENT_LIMIT", 3_000_000)
    async with connected() as (peer, other):
        reply = peer.request("ask", {"text": "x" * 2_000_000})
        other.send({"id": 0, "result": "heard"})
        assert await reply == "heard"

        for _ in range(3):
            peer.notify("tell", {"text": "x" * 2_000_000})
        assert peer.fault == "it stopped reading its input"


odd = st.sampled_from([None, True, False, 0.0, -1, "0", [], {}, [[0]], "x"])
junk = st.one_of(
    st.binary(max_size=40),
    st.builds(
        lambda opener, depth: opener * depth, st.sampled_from([b"[", b'{"a":']), st.integers(1, 50_000)
    ),
    st.just(b'{"id":' + b"9" * 5000 + b"}"),
    st.dictionaries(st.sampled_from(["id", "method", "params", "result", "error"]), odd).map(
        lambda message: json.dumps(message).encode()
    ),
)


@given(st.lists(junk, max_size=8), st.integers(0, 30))
async def test_junk_is_skipped_wherever_a_read_ends(lines, cut):
    async with connected() as (peer, other):
        reply = peer.request("ask", {})
        real = '{"id":0,"result":"é\u2028"}\r\n'.encode()
        other.writer.write(b"\n".join([*lines, real[:cut]]))
        for _ in range(3):
            await asyncio.sleep(0)
        other.writer.write(real[cut:])

        assert await reply == "é\u2028"
