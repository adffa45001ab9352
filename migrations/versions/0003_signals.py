"""Signals, and the process that wrote each stream."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

SIGNALS = """
    SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, s.attempt, s.model, s.optimizer, x.step,
        x.layer, x.name, x.value
    FROM gradhealth_signal_rows x
    JOIN (
        SELECT run_id, stream, model, optimizer,
            DENSE_RANK() OVER (PARTITION BY run_id ORDER BY attempt_started) - 1 AS attempt
        FROM gradhealth_stream_rows
    ) s ON s.run_id = x.run_id AND s.stream = x.stream
    LEFT JOIN gradhealth_run_rows r ON r.run_id = x.run_id
    WHERE r.deleted IS NOT TRUE"""


def upgrade() -> None:
    op.add_column("gradhealth_stream_rows", sa.Column("host", TEXT))
    op.add_column("gradhealth_stream_rows", sa.Column("process", sa.BigInteger()))
    key = {"run_id": TEXT, "stream": TEXT, "step": sa.BigInteger(), "layer": TEXT, "name": TEXT}
    op.create_table(
        "gradhealth_signal_rows",
        *(sa.Column(name, kind, nullable=False) for name, kind in key.items()),
        sa.Column("value", sa.Double()),
        sa.PrimaryKeyConstraint(*key),
    )
    op.execute(f"CREATE VIEW gradhealth_signals AS {SIGNALS}")
