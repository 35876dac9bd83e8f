"""`buzz-gateway run`."""

from gateway.cli.options import with_settings
from gateway.config.sources import Sources


@with_settings()
def run(sources: Sources) -> None:
    """Run the service. This is the default command."""
    from gateway import app

    raise SystemExit(app.run(sources))
