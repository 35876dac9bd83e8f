"""Background work, the faults of an agent's programs, every kind of question, and a session's trust."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "faults",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("login", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("avoid_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "login"),
    )
    op.create_table(
        "background",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("conversation", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("owed", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "conversation"),
    )
    op.add_column("approvals", sa.Column("kind", sa.Text(), nullable=True))
    op.add_column("approvals", sa.Column("turn", sa.Text(), nullable=True))
    op.add_column("approvals", sa.Column("left_until", sa.Double(), nullable=True))
    op.add_column("sessions", sa.Column("trust", sa.Text(), nullable=True))
