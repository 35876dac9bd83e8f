"""`buzz-gateway run`."""

from gateway.cli.options import with_settings
from gateway.cli.output import fail
from gateway.config.sources import Sources


@with_settings()
def run(sources: Sources) -> None:
    """Run the service. This is the default command."""
    from gateway import app
    from gateway.store.errors import StoreError
    from gateway.telemetry.server import ListenError

    try:
        app.run(sources)
    except (StoreError, ListenError) as error:
        fail(str(error), 1)
