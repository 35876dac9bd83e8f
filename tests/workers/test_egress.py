"""The egress policy is judged on addresses alone. The proxy dials only servers that the test made on loopback."""

import asyncio
import base64
import socket
from ipaddress import ip_address

import pytest

from gateway.model.egress import Egress
from gateway.workers.sandbox import egress_proxy
from gateway.workers.sandbox.egress_proxy import EgressProxy, outer_proxy

PUBLIC = ("93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822")
PRIVATE = (
    *(
        "127.0.0.1",
        "127.9.9.9",
        "0.0.0.0",
        "10.0.0.5",
        "172.16.0.1",
        "192.168.1.1",
        "100.64.0.1",
        "224.0.0.1",
    ),
    *("255.255.255.255", "::1", "::", "fc00::1", "fec0::1", "ff0e::1", "::10.0.0.5", "::ffff:127.0.0.1"),
    *("64:ff9b::a00:5", "2002:a00:5::1", "2001:0:4136:e378:8000:63bf:3fff:fdd2"),
)
METADATA = (
    *("169.254.169.254", "169.254.170.2", "::ffff:169.254.169.254", "fe80::1", "fd00:ec2::254"),
    *("100.100.100.200", "168.63.129.16", "192.0.0.192"),
)


def dialled(setting, host="example.com", port=443):
    egress = Egress.parse(setting)
    addresses = (*PUBLIC, *PRIVATE, *METADATA)
    return {each for each in addresses if egress.may_dial(host, port, ip_address(each))}


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("public", PUBLIC),
        ("none", ()),
        ("any", (*PUBLIC, *PRIVATE, *METADATA)),
        ("other.com", ()),
        ("*.com", PUBLIC),
        ("*.example.com", ()),
        ("ample.com", ()),
        ("example.com:22", ()),
        ("Example.COM.:443", (*PUBLIC, *PRIVATE)),
        ("public, 10.0.0.5", (*PUBLIC, "10.0.0.5")),
    ],
)
def test_a_name_is_judged_by_the_address_that_it_resolves_to(setting, allowed):
    assert dialled(setting) == set(allowed)


def test_a_name_that_is_not_listed_is_not_even_looked_up():
    egress = Egress.parse("*.example.com\tpypi.org, [::1]:8080,bücher.de")
    hosts = ("a.b.example.com", "PYPI.org.", "xn--bcher-kva.de", "example.com", "pypi.org.evil.net", "::1")
    assert [egress.may_look_up(host, 443) for host in hosts] == [True, True, True, False, False, False]
    assert egress.may_look_up("0:0::1", 8080)
    assert not Egress.parse("none").may_look_up("none", 443)


@pytest.mark.parametrize(
    "text",
    ["https://example.com", "example.com/x", "10.0.0.0/8", "*", "a:0", "a:99999", "any,a.com", "off", ","],
)
def test_a_bad_list_is_refused(text):
    with pytest.raises(ValueError, match=r"host"):
        Egress.parse(text)


class Rig:
    """A proxy, and a server that echoes."""

    def __init__(self):
        self.refusals, self.heard, self.proxy = 0, [], None

    async def echo(self, reader, writer):
        self.heard.append(b"")
        while data := await reader.read(4096):
            self.heard[-1] += data
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n" if data.startswith(b"CONNECT") else data)
        writer.close()

    async def start(self, setting, token=None, env=None):
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.proxy = EgressProxy(Egress.parse(setting), token, env or {}, self.count)
        await self.proxy.serve(listener)

    def count(self):
        self.refusals += 1

    async def send(self, *lines, then=b""):
        reader, writer = await asyncio.open_connection(*self.address)
        writer.write("\r\n".join([*lines, "", ""]).encode() + then)
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        return answer.decode()


@pytest.fixture
async def rig():
    rig = Rig()
    async with await asyncio.start_server(rig.echo, "127.0.0.1", 0) as server:
        rig.port = server.sockets[0].getsockname()[1]
        yield rig
        await rig.proxy.close()


async def test_a_tunnel_to_a_listed_host_carries_bytes_unchanged(rig):
    await rig.start(f"localhost:{rig.port}")

    answer = await rig.send(f"CONNECT localhost:{rig.port} HTTP/1.1", then=b"\x16\x03hello")

    assert answer == "HTTP/1.1 200 Connection established\r\n\r\n\x16\x03hello"
    assert rig.refusals == 0


@pytest.mark.parametrize("setting", ["public", "none", "example.com", "localhost:1"])
async def test_loopback_is_refused_in_every_spelling_and_counted(rig, setting):
    await rig.start(setting)
    hosts = ("localhost", "127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]")

    for host in hosts:
        for request in (f"CONNECT {host}:{rig.port}", f"GET http://{host}:{rig.port}/"):
            assert "403 BUZZ_GATEWAY_EGRESS does not allow" in await rig.send(f"{request} HTTP/1.1")
    assert (rig.refusals, rig.heard) == (2 * len(hosts), [])


async def test_a_plain_request_goes_on_without_the_proxys_headers_and_only_with_the_token(rig):
    await rig.start("any", token="t0ken")
    request = (f"POST http://127.0.0.1:{rig.port}/a?b=c HTTP/1.1", "Host: other", "X-Kept: 1")

    assert " 407 " in await rig.send(*request)
    assert rig.heard == []
    login = base64.b64encode(b"worker:t0ken").decode()
    assert await rig.send(*request, f"Proxy-Authorization: Basic {login}", then=b"body") == (
        f"POST /a?b=c HTTP/1.1\r\nHost: 127.0.0.1:{rig.port}\r\nX-Kept: 1\r\nConnection: close\r\n\r\nbody"
    )


@pytest.mark.parametrize(
    "line", ["GET / HTTP/1.1", "CONNECT localhost HTTP/1.1", "CONNECT [:1 HTTP/1.1", "é"]
)
async def test_a_malformed_request_is_told_so(rig, line):
    await rig.start("none")
    assert " 400 " in await rig.send(line)


async def test_connections_past_the_limit_are_turned_away(rig, monkeypatch):
    monkeypatch.setattr(egress_proxy, "MAX_CONNECTIONS", 1)
    await rig.start("localhost")
    reader, writer = await asyncio.open_connection(*rig.address)
    writer.write(f"CONNECT localhost:{rig.port} HTTP/1.1\r\n\r\n".encode())
    await reader.readline()

    second, other = await asyncio.open_connection(*rig.address)
    assert b" 503 " in await second.readline()
    other.close()
    writer.close()


async def test_an_outer_proxy_is_asked_for_a_listed_name(rig):
    await rig.start("git.test", env={"HTTPS_PROXY": f"http://me:pw@127.0.0.1:{rig.port}"})

    assert " 200 " in await rig.send("CONNECT git.test:443 HTTP/1.1")
    assert rig.heard[0].startswith(b"CONNECT git.test:443 HTTP/1.1")
    assert base64.b64encode(b"me:pw") in rig.heard[0]
    assert outer_proxy({"https_proxy": "proxy:3128", "NO_PROXY": ".test"}, "https://git.test") is None
