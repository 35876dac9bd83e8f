"""What a company puts between a gateway and its relay: a private authority, TLS and a proxy. All on loopback."""

import asyncio
import base64
import contextlib
import datetime
import ssl
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def private_certificate(folder, host):
    """Returns the file to trust, and a server's context. The certificate is its own authority."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={host}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, public, private = serialization.Encoding.PEM, folder / f"{host}.pem", folder / f"{host}.key"
    public.write_bytes(certificate.public_bytes(pem))
    private.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(public, private)
    return public, context


@contextlib.asynccontextmanager
async def tls_front(port, context):
    """Yields a port that speaks TLS and passes everything on to `port`."""
    async with _serving(lambda reader, writer: _join(reader, writer, port), context) as front:
        yield front


@contextlib.asynccontextmanager
async def proxy(port, *, login=None, context=None):
    """Yields a proxy's port and the requests' first lines. Whatever is asked for, it connects only to `port`."""
    asked = []

    async def handle(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        method, target, _ = head.decode().split(" ", 2)
        asked.append(f"{method} {target}")
        if login and base64.b64encode(login.encode()) not in head:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
        elif method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await _join(reader, writer, port)
        else:
            head = head.replace(target.encode(), urlsplit(target).path.encode(), 1)
            await _join(reader, writer, port, head[:-2] + b"Connection: close\r\n\r\n")

    async with _serving(handle, context) as own:
        yield own, asked


@contextlib.asynccontextmanager
async def _serving(handle, context):
    tasks = []

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            await handle(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks)


async def _join(reader, writer, port, first=b""):
    async def copy(source, sink):
        with contextlib.closing(sink):
            while data := await source.read(65536):
                sink.write(data)

    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    far_writer.write(first)
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
