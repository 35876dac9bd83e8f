"""`buzz-gateway move-store`."""

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_json, print_table, print_text
from gateway.config.sources import Sources


@with_settings(Scope.SERVICE)
def move_store(sources: Sources, as_json: AsJson = False) -> None:
    """Copy the SQLite store in --data-dir into the empty PostgreSQL database at --database-url."""
    from gateway.config.load import load_service
    from gateway.store import moving

    service = load_service(sources)
    if not service.database_url:
        fail("Set BUZZ_GATEWAY_DATABASE_URL to the PostgreSQL database to copy into.", WRONG_USAGE)
    counts = moving.move_store(service.data_dir, service.database_url)
    if as_json:
        print_json(counts)
        return
    print_table(("Table", "Rows copied"), counts.items())
    print_text(
        "\nStart the service with this BUZZ_GATEWAY_DATABASE_URL. The SQLite store is unchanged, "
        "but is marked as moved, so that no service answers from it again."
    )
