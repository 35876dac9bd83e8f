"""Who approved the requests of a turn."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("turns", sa.Column("approved_by", sa.Text(), nullable=True))
