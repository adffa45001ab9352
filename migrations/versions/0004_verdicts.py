"""What the choice of baselines needs of a run, the models in a checkpoint, and attempts that overlap in time."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

COLUMNS = {
    "gradhealth_save_rows": "holds",
    "gradhealth_run_rows": "parent_id datasets experiment_options summary settled tagged_summary tagged_champion",
}
LABELS = "gradhealth_label_rows"
# By view: its table, and that table's columns.
VIEWS = {
    "gradhealth_steps": (
        "step",
        "step time loss loss_state lr grad_norm grad_state clipped_grad_norm skipped input_non_finite "
        "output_non_finite step_time backward_passes graph_size detail",
    ),
    "gradhealth_parameters": (
        "parameter",
        "step layer parameter detail lr grad_state grad_norm grad_mean grad_std grad_max grad_zero_fraction "
        "grad_non_finite grad_zero_units grad_histogram backward_grad_norm carried_grad_norm weight_state weight_norm "
        "weight_mean weight_std weight_max weight_unit_spread weight_similarity weight_histogram update_norm "
        "update_ratio update_shrink stalled_fraction",
    ),
    "gradhealth_activations": (
        "activation",
        "step layer state mean std max zero_fraction non_finite units samples unit_range dead_fraction "
        "saturated_fraction histogram grad_state grad_norm",
    ),
    "gradhealth_signals": ("signal", "step layer name value"),
}
QUERY = """
    SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, s.attempt, s.model, s.optimizer, {columns}
    FROM gradhealth_{table}_rows x
    JOIN (
        SELECT a.run_id, a.stream, COALESCE(b.model, a.model) AS model, a.optimizer,
            COALESCE(b.attempt, DENSE_RANK() OVER (PARTITION BY a.run_id ORDER BY a.attempt_started) - 1) AS attempt
        FROM gradhealth_stream_rows a LEFT JOIN gradhealth_label_rows b ON b.run_id = a.run_id AND b.stream = a.stream
    ) s ON s.run_id = x.run_id AND s.stream = x.stream
    LEFT JOIN gradhealth_run_rows r ON r.run_id = x.run_id
    WHERE r.deleted IS NOT TRUE"""


def upgrade() -> None:
    for table, names in COLUMNS.items():
        for name in names.split():
            op.add_column(table, sa.Column(name, TEXT))
    op.execute("ALTER TABLE gradhealth_run_rows RENAME COLUMN validation_keys TO metrics")
    op.execute("ALTER TABLE gradhealth_run_rows RENAME COLUMN validation TO curves")
    op.execute("UPDATE gradhealth_run_rows SET curves = NULL, whole = FALSE")  # fetched again, with their times
    op.create_table(
        LABELS,
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("stream", TEXT, nullable=False),
        sa.Column("attempt", sa.BigInteger()),
        sa.Column("model", TEXT),
        sa.PrimaryKeyConstraint("run_id", "stream"),
    )
    for view, (table, names) in VIEWS.items():
        query = QUERY.format(table=table, columns=", ".join(f"x.{name}" for name in names.split()))
        if op.get_bind().dialect.name == "sqlite":
            op.execute(f"DROP VIEW {view}")
            op.execute(f"CREATE VIEW {view} AS {query}")
        else:  # this keeps its grants, and users' views that are built on it
            op.execute(f"CREATE OR REPLACE VIEW {view} AS {query}")
