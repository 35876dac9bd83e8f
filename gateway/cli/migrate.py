"""`buzz-gateway migrate`."""

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import print_json, print_text
from gateway.config.sources import Sources


@with_settings(Scope.SERVICE)
def migrate(sources: Sources, as_json: AsJson = False) -> None:
    """Upgrade the store to this release's format, after keeping a copy of an SQLite one."""
    from gateway.config.load import load_service
    from gateway.store import moving

    service = load_service(sources)
    done = moving.migrate(service.data_dir, service.database_url)
    if as_json:
        print_json(done._asdict())
    elif done.old_format == done.format:
        print_text(f"The store {done.store} is already in format {done.format}.")
    else:
        print_text(f"Upgraded the store {done.store} from format {done.old_format} to {done.format}.")
        if done.copy:
            print_text(
                f"A copy from before is at {done.copy}. It holds messages: delete it when you need it no more."
            )
