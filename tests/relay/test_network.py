"""Reaching a relay through a proxy, under a private authority, and past a dead address."""

import contextlib
import socket
from urllib.parse import urlsplit

import pytest

from gateway.nostr.identity import Identity
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import open_http_session
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import RelayError
from gateway.relay.media import upload
from tests.support.network import private_certificate, proxy, tls_front
from tests.support.people import AGENT
from tests.support.relay import RelayDouble


async def use_socket_http_and_media(address):
    async with open_http_session() as http:
        client = Relay(http, address, Identity(AGENT))
        async with client.connect(None, None):
            assert client.is_buzz
            assert await client.query([{"kinds": [0]}], Lane.CONTEXT) == []
            path = urlsplit((await upload(client, b"a report", "report.txt")).url).path
            assert await client.bridge.download(path, path[7:71], max_bytes=100) == b"a report"


@pytest.fixture
async def secure(tmp_path):
    """The port of `wss://buzz.invalid`, and its authority."""
    file, context = private_certificate(tmp_path, "buzz.invalid")
    async with RelayDouble(public_url="wss://buzz.invalid") as relay, tls_front(relay.port, context) as port:
        yield port, file.read_text()


async def test_a_private_authority_is_trusted_once_it_is_named(secure):
    port, authority = secure
    urls = ("wss://buzz.invalid", f"wss://127.0.0.1:{port}")
    with pytest.raises(RelayError, match="CERTIFICATE_VERIFY_FAILED"):
        await use_socket_http_and_media(RelayAddress(*urls))

    address = RelayAddress(*urls, authorities=authority)
    await use_socket_http_and_media(address)
    assert address.tls.cert_store_stats()["x509"] == RelayAddress(*urls).tls.cert_store_stats()["x509"] + 1


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("dial", [None, "wss://inner.invalid:8443"])
async def test_everything_tunnels_through_the_proxy(secure, tmp_path, monkeypatch, scheme, dial):
    port, authority = secure
    file, context = private_certificate(tmp_path, "localhost")
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with proxy(port, login="me:p@ss", context=context if scheme == "https" else None) as (at, asked):
        url, trusted = f"{scheme}://me:p%40ss@localhost:{at}", authority + file.read_text()
        await use_socket_http_and_media(
            RelayAddress("wss://buzz.invalid", dial, proxy=url, authorities=trusted)
        )

    assert set(asked) == {"CONNECT inner.invalid:8443" if dial else "CONNECT buzz.invalid:443"}


async def test_a_relay_without_tls_is_reached_through_the_proxy_too():
    async with RelayDouble(public_url="ws://buzz.invalid") as relay, proxy(relay.port) as (at, asked):
        await use_socket_http_and_media(RelayAddress(relay.public_url, proxy=f"http://127.0.0.1:{at}"))

    assert {"CONNECT buzz.invalid:80", "PUT http://buzz.invalid/upload"} < set(asked)


async def test_a_proxys_refusal_names_it_without_its_password(secure):
    async with proxy(secure[0], login="me:right") as (at, _), open_http_session() as http:
        address = RelayAddress("wss://buzz.invalid", proxy=f"http://me:hunter2@127.0.0.1:{at}")
        for attempt in (
            use_socket_http_and_media(address),
            Relay(http, address, Identity(AGENT)).bridge.info(),
        ):
            with pytest.raises(RelayError, match=f"through the proxy http://127.0.0.1:{at}: .*407") as caught:
                await attempt
            assert "hunter2" not in str(caught.value)


async def test_an_address_that_drops_packets_is_passed_over(monkeypatch):
    async with RelayDouble(public_url="ws://buzz.invalid") as relay:
        with contextlib.ExitStack() as sockets:
            # Linux drops the SYN for a listener whose queue is full.
            dead = sockets.enter_context(socket.create_server(("127.0.0.2", relay.port), backlog=0))
            sockets.enter_context(socket.create_connection(dead.getsockname()))
            hosts = [
                (socket.AF_INET, socket.SOCK_STREAM, 6, "", (f"127.0.0.{n}", relay.port)) for n in (2, 1)
            ]
            monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: hosts)

            address = RelayAddress(relay.public_url, f"ws://buzz.invalid:{relay.port}")
            await use_socket_http_and_media(address)
