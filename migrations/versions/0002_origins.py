"""Where each run came from, whether its record is whole, and what became of checkpoint files."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TYPES = {"text": TEXT, "integer": sa.BigInteger(), "real": sa.Double(), "flag": sa.Boolean()}

COLUMNS = {
    "gradhealth_save_rows": "checkpoint:text sha256:text modified:integer weights_time:real has_nan:flag",
    "gradhealth_run_rows": "expected_chunks:text missing:text incomplete:text changed_time:real",
}
TABLES = {
    "gradhealth_file_rows": (
        "run_id checkpoint time",
        "run_id:text checkpoint:text time:real state:text sha256:text path:text file:text",
    ),
    "gradhealth_origin_rows": ("run_id origin", "run_id:text origin:text server:text workspace:text found:flag"),
}

RUNS = """
    SELECT run_id, run_name, experiment_id, experiment_name, run_state, start_time, end_time,
        COALESCE(end_time, (
            SELECT MAX((
                SELECT x.time FROM gradhealth_step_rows x WHERE x.run_id = s.run_id AND x.stream = s.stream
                ORDER BY x.step DESC LIMIT 1
            )) FROM gradhealth_stream_rows s WHERE s.run_id = r.run_id
        ), start_time) AS last_time,
        url, status, finding, baselines, is_baseline, steps, peak_lr, final_loss, params, source_commit,
        incomplete, tagged_status
    FROM gradhealth_run_rows r
    WHERE NOT deleted
        AND (missing IS NOT NULL OR EXISTS (SELECT 1 FROM gradhealth_stream_rows s WHERE s.run_id = r.run_id))"""
ORIGINS = """
    SELECT r.run_id, o.server, o.workspace, r.changed_time
    FROM gradhealth_run_rows r LEFT JOIN gradhealth_origin_rows o ON o.run_id = r.run_id AND o.found
    WHERE NOT r.deleted AND r.aged_out IS NOT TRUE"""


def columns(spec: str, key: str = "") -> list[sa.Column]:
    fields = [field.split(":") for field in spec.split()]
    return [sa.Column(name, TYPES[kind], nullable=name not in key.split()) for name, kind in fields]


def upgrade() -> None:
    for table, spec in COLUMNS.items():
        for column in columns(spec):
            op.add_column(table, column)
    for table, (key, spec) in TABLES.items():
        op.create_table(table, *columns(spec, key), sa.PrimaryKeyConstraint(*key.split()))
    op.execute("UPDATE gradhealth_run_rows SET whole = FALSE")  # it was set without a look for gaps
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW gradhealth_runs")
        op.execute(f"CREATE VIEW gradhealth_runs AS {RUNS}")
    else:  # this keeps its grants, and users' views that are built on it
        op.execute(f"CREATE OR REPLACE VIEW gradhealth_runs AS {RUNS}")
    op.execute(f"CREATE VIEW gradhealth_origins AS {ORIGINS}")
