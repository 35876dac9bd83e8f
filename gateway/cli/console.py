"""`buzz-gateway console`."""

import contextlib
import sys
from typing import Annotated

import typer

from gateway.cli.options import Scope, with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_text, warn
from gateway.config import parsers
from gateway.config.sources import Sources

_SHORTEST_SAFE_TOKEN = 16


@with_settings(Scope.SERVICE)
def console(
    sources: Sources,
    listen: Annotated[str, typer.Option(metavar="ADDRESS", help="HOST:PORT, or a port.")] = "127.0.0.1:9465",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name under which a proxy offers the console.")
    ] = None,
    no_link: Annotated[
        bool, typer.Option("--no-link", help="Print the address without the token, as for a log.")
    ] = False,
) -> None:
    """Serve a web page on the store, and print its login link."""
    from gateway.cli.running import run_to_end
    from gateway.config.load import load_service
    from gateway.console.access import is_loopback
    from gateway.console.server import Store, serving
    from gateway.telemetry.logs import configure_logs
    from gateway.telemetry.server import ListenError

    address, service = _address(listen), load_service(sources)
    hosts, token = [name.partition(":")[0] for name in allow_host or ()], service.console_token
    if any("/" in name for name in allow_host or ()):
        fail("--allow-host takes a host's name, such as console.example.com, and not a URL.", WRONG_USAGE)
    if no_link and not token:
        fail("With --no-link nobody could log in. Set BUZZ_GATEWAY_CONSOLE_TOKEN too.", WRONG_USAGE)
    store = Store(service.data_dir, service.database_url)
    if token and len(token) < _SHORTEST_SAFE_TOKEN:
        warn("BUZZ_GATEWAY_CONSOLE_TOKEN is short enough to guess. Use `openssl rand -hex 32`.")
    if not is_loopback(address[0]):
        warn(
            "the console speaks plain HTTP. Beyond this host, reach it through a tunnel or a proxy with TLS."
        )

    async def serve() -> None:
        configure_logs(service.log_level, service.log_format)
        async with serving(store, address, token=token, other_hosts=hosts) as link:
            await offer(link.partition("?")[0] if no_link else link)

    try:
        run_to_end(serve())
    except ListenError as error:
        fail(str(error))


async def offer(link: str) -> None:
    """Returns when the command is told to stop."""
    import asyncio

    print_text(f"The console is at {link}")
    sys.stdout.flush()
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Future()


def _address(text: str) -> tuple[str, int]:
    address = None
    with contextlib.suppress(ValueError):
        address = parsers.listen_address(text.strip())
    if address is None:
        fail("--listen takes HOST:PORT, such as 127.0.0.1:9465, or a port.", WRONG_USAGE)
    return address
