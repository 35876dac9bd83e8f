"""Schema, migrations, inbox, outbox and leases. The only SQL; one code path for SQLite and PostgreSQL."""
