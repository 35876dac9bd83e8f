"""The model that was chosen for a conversation."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "chosen_models",
        sa.Column("agent", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("conversation", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("agent", "conversation"),
    )
