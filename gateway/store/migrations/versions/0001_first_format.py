"""The first store format."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "agents",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("pubkey", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("floor", sa.BigInteger(), nullable=False),
        sa.Column("channels_at", sa.Double(), nullable=False),
        sa.Column("paused", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("wait", sa.Text(), nullable=True),
        sa.Column("wait_since", sa.Double(), nullable=True),
        sa.Column("wait_until", sa.Double(), nullable=True),
        sa.Column("stopped", sa.Text(), nullable=True),
        sa.Column("nudged", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("report", sa.JSON(), nullable=True),
        sa.Column("replica", sa.Text(), nullable=True),
        sa.Column("epoch", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("pubkey"),
    )
    op.create_table(
        "approvals",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("post", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("request", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "post"),
    )
    op.create_table(
        "broken_agents",
        sa.Column("replica", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("problem", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("replica", "name"),
    )
    op.create_table(
        "channels",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("description", sa.JSON(), nullable=False),
        sa.Column("complete_until", sa.Double(), nullable=False),
        sa.Column("agent_turns", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("heard_until", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("agent", "id"),
    )
    op.create_table(
        "inbox",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("agent", sa.Integer(), nullable=False),
        sa.Column("event_id", sa.Text(), nullable=False),
        sa.Column("author", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("channel", sa.Text(), nullable=False),
        sa.Column("conversation", sa.Text(), nullable=False),
        sa.Column("place", sa.Text(), nullable=False),
        sa.Column("event", sa.LargeBinary(), nullable=True),
        sa.Column("edit", sa.LargeBinary(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("state_at", sa.Double(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("trust", sa.Text(), nullable=True),
        sa.Column("from_agent", sa.Boolean(), nullable=False),
        sa.Column("prompt_tag", sa.Text(), nullable=False),
        sa.Column("aged_from", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("worker_exits", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("rerun", sa.Text(), nullable=True),
        sa.Column("turn", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("letter", sa.Text(), nullable=True),
        sa.Column("story", sa.Text(), nullable=False),
        sa.CheckConstraint("(state = 'dead') = (letter IS NOT NULL)", name="inbox_letter"),
        sa.CheckConstraint(
            "event IS NOT NULL OR state = 'done' OR state = 'cancelled' OR state = 'refused'",
            name="inbox_event",
        ),
        sa.CheckConstraint(
            "state = 'held' OR state = 'queued' OR state = 'running' OR state = 'done'"
            " OR state = 'cancelled' OR state = 'dead' OR state = 'refused'",
            name="inbox_state",
        ),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "inbox_ages", "inbox", ["agent", "aged_from"], unique=False, sqlite_where=sa.text("state = 'queued'")
    )
    op.create_index("inbox_by_event", "inbox", ["event_id", "agent"], unique=True)
    op.create_index("inbox_by_state", "inbox", ["agent", "state", "state_at", "seq", "trust"], unique=False)
    op.create_index(
        "inbox_guests",
        "inbox",
        ["agent", "author"],
        unique=False,
        sqlite_where=sa.text("state = 'queued' AND trust = 'guest'"),
    )
    op.create_index(
        "inbox_held", "inbox", ["agent", "author"], unique=False, sqlite_where=sa.text("state = 'held'")
    )
    op.create_index(
        "inbox_in_transit",
        "inbox",
        ["agent", "turn"],
        unique=False,
        sqlite_where=sa.text("state = 'done' AND event IS NOT NULL"),
    )
    op.create_index(
        "inbox_letters", "inbox", ["letter"], unique=False, sqlite_where=sa.text("letter IS NOT NULL")
    )
    op.create_index(
        "inbox_waiting",
        "inbox",
        ["agent", "conversation", "place", "created_at"],
        unique=False,
        sqlite_where=sa.text("state = 'queued'"),
    )
    op.create_table(
        "marks",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "name"),
    )
    op.create_table(
        "outbox",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("agent", sa.Integer(), nullable=False),
        sa.Column("post", sa.Text(), nullable=False),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("turn", sa.Text(), nullable=True),
        sa.Column("event_id", sa.Text(), nullable=False),
        sa.Column("event", sa.LargeBinary(), nullable=True),
        sa.Column("fallbacks", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("state_at", sa.Double(), nullable=False),
        sa.Column("added_at", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.CheckConstraint("state = 'pending' OR state = 'sent' OR state = 'refused'", name="outbox_state"),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index("outbox_by_post", "outbox", ["post"], unique=False)
    op.create_index("outbox_by_state", "outbox", ["agent", "state", "state_at"], unique=False)
    op.create_index("outbox_by_turn", "outbox", ["turn"], unique=False)
    op.create_index(
        "outbox_pending", "outbox", ["agent", "seq"], unique=False, sqlite_where=sa.text("state = 'pending'")
    )
    op.create_table(
        "reactions",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("target", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("emoji", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("channel", sa.Text(), nullable=False),
        sa.Column("reaction_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "target", "emoji"),
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("alive_until", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("serves", sa.JSON(), nullable=True),
        sa.Column("last_commit", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "sessions",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("conversation", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("setup", sa.Text(), nullable=False),
        sa.Column("turns", sa.Integer(), nullable=False),
        sa.Column("usd", sa.Double(), nullable=True),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "conversation"),
    )
    op.create_table(
        "threads",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("root", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("since", sa.BigInteger(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "root"),
    )
    op.create_table(
        "usage",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("day", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("author", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("turns", sa.Integer(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("usd", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "day", "author"),
    )
    op.create_table(
        "usage_limits",
        sa.Column("login", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("login"),
    )
