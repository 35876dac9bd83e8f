"""Which owner a stored sibling verdict is about."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("inbox", sa.Column("sibling_of", sa.Text(), nullable=True))
