"""The model and the effort that a session goes back to."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("default_model", sa.Text(), nullable=True))
    op.add_column("sessions", sa.Column("default_effort", sa.Text(), nullable=True))
