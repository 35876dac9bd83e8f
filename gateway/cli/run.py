"""`buzz-gateway run`."""

import contextlib
import os
import signal
from collections.abc import Iterator

from gateway.cli.options import with_settings
from gateway.cli.output import fail
from gateway.config.sources import Sources


@with_settings()
def run(sources: Sources) -> None:
    """Run the service. This is the default command."""
    with _early_signals():
        _serve(sources)


@contextlib.contextmanager
def _early_signals() -> Iterator[None]:
    """Until the service handles signals itself, it has begun nothing that a stop would have to finish."""
    before = {signal.SIGHUP: signal.signal(signal.SIGHUP, lambda *_: None)}
    for number in (signal.SIGTERM, signal.SIGINT):
        before[number] = signal.signal(number, lambda *_: os._exit(0))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _serve(sources: Sources) -> None:
    from gateway.service import process
    from gateway.telemetry.server import ListenError

    try:
        process.run(sources)
    except ListenError as error:
        fail(str(error), 1)
