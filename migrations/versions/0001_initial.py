"""The first schema: tables, and the views that people query."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TYPES = {"text": TEXT, "integer": sa.BigInteger(), "real": sa.Double(), "flag": sa.Boolean()}

# Spelled out, not taken from the package: a migration must not change when the code does.
# Table: (primary key, columns as name:type).
TABLES = {
    "gradhealth_stream_rows": (
        "run_id stream",
        "run_id:text stream:text attempt_started:integer time:real model:text optimizer:text framework:text "
        "first_step:integer resumed_from:text metric_prefix:text options:text ",
    ),
    "gradhealth_step_rows": (
        "run_id stream step",
        "run_id:text stream:text step:integer time:real loss:real loss_state:text lr:real grad_norm:real "
        "grad_state:text clipped_grad_norm:real skipped:flag input_non_finite:flag output_non_finite:flag "
        "step_time:real backward_passes:integer graph_size:integer detail:flag ",
    ),
    "gradhealth_parameter_rows": (
        "run_id stream step parameter",
        "run_id:text stream:text step:integer layer:text parameter:text detail:flag lr:real grad_state:text "
        "grad_norm:real grad_mean:real grad_std:real grad_max:real grad_zero_fraction:real "
        "grad_non_finite:integer grad_zero_units:real grad_histogram:text backward_grad_norm:real "
        "carried_grad_norm:real weight_state:text weight_norm:real weight_mean:real weight_std:real "
        "weight_max:real weight_unit_spread:real weight_similarity:real weight_histogram:text update_norm:real "
        "update_ratio:real update_shrink:real stalled_fraction:real ",
    ),
    "gradhealth_activation_rows": (
        "run_id stream step layer",
        "run_id:text stream:text step:integer layer:text state:text mean:real std:real max:real "
        "zero_fraction:real non_finite:integer units:integer samples:integer unit_range:real dead_fraction:real "
        "saturated_fraction:real histogram:text grad_state:text grad_norm:real ",
    ),
    "gradhealth_layer_rows": (
        "run_id stream layer step",
        "run_id:text stream:text layer:text step:integer position:integer kind:text role:text curve:text ran:flag ",
    ),
    "gradhealth_weight_rows": (
        "run_id stream parameter step",
        "run_id:text stream:text parameter:text step:integer layer:text position:integer shape:text size:integer "
        "fan_in:integer dtype:text trainable:flag holder:text registered:flag weight_decay:real ",
    ),
    "gradhealth_event_rows": (
        "run_id stream step number",
        "run_id:text stream:text step:integer number:integer kind:text layer:text next_layer:text operation:text "
        "value:real text:text ",
    ),
    "gradhealth_save_rows": (
        "run_id save",
        "run_id:text save:text stream:text step:integer time:real action:text fingerprint:text size:integer "
        "host:text path:text file:text uri:text ",
    ),
    "gradhealth_run_rows": (
        "run_id",
        "run_id:text run_name:text experiment_id:text experiment_name:text run_state:text start_time:real "
        "end_time:real url:text deleted:flag is_baseline:flag tagged_status:text tagged_finding:text params:text "
        "source_commit:text validation_keys:text validation:text "
        "whole:flag aged_out:flag profile:text verdict_key:text status:text finding:text baselines:text "
        "steps:integer peak_lr:real final_loss:real ",
    ),
    "gradhealth_chunk_rows": (
        "run_id name",
        "run_id:text name:text ",
    ),
    "gradhealth_finding_rows": (
        "run_id position",
        "run_id:text position:integer rule:text severity:text layer:text step:integer message:text advice:text "
        "last_good_checkpoint:text first_bad_checkpoint:text last_good_url:text first_bad_url:text "
        "attempt:integer model:text optimizer:text ",
    ),
    "gradhealth_checkpoint_rows": (
        "run_id position",
        "run_id:text position:integer step:integer uri:text url:text status:text verified:flag action:text "
        "host:text path:text time:real attempt:integer ",
    ),
    "gradhealth_comparison_rows": (
        "run_id key",
        "run_id:text key:text findings:text ",
    ),
    "gradhealth_delivery_rows": (
        "report destination",
        "report:text destination:text covered_until:real served:real tried:real failures:integer error:text ",
    ),
}

STREAMS = """(
    SELECT run_id, stream, model, optimizer,
        DENSE_RANK() OVER (PARTITION BY run_id ORDER BY attempt_started) - 1 AS attempt
    FROM gradhealth_stream_rows
)"""

VIEWS = {
    "gradhealth_runs": """
        SELECT run_id, run_name, experiment_id, experiment_name, run_state, start_time, end_time,
            COALESCE(end_time, (
                SELECT MAX((
                    SELECT x.time FROM gradhealth_step_rows x WHERE x.run_id = s.run_id AND x.stream = s.stream
                    ORDER BY x.step DESC LIMIT 1
                )) FROM gradhealth_stream_rows s WHERE s.run_id = r.run_id
            ), start_time) AS last_time,
            url, status, finding, baselines, is_baseline, steps, peak_lr, final_loss, params, source_commit
        FROM gradhealth_run_rows r
        WHERE NOT deleted AND EXISTS (SELECT 1 FROM gradhealth_stream_rows s WHERE s.run_id = r.run_id)""",
    "gradhealth_steps": f"""
        SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, s.attempt, s.model, s.optimizer, x.step,
            x.time, x.loss, x.loss_state, x.lr, x.grad_norm, x.grad_state, x.clipped_grad_norm, x.skipped,
            x.input_non_finite, x.output_non_finite, x.step_time, x.backward_passes, x.graph_size, x.detail
        FROM gradhealth_step_rows x
        JOIN {STREAMS} s ON s.run_id = x.run_id AND s.stream = x.stream
        LEFT JOIN gradhealth_run_rows r ON r.run_id = x.run_id
        WHERE r.deleted IS NOT TRUE""",
    "gradhealth_parameters": f"""
        SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, s.attempt, s.model, s.optimizer, x.step,
            x.layer, x.parameter, x.detail, x.lr, x.grad_state, x.grad_norm, x.grad_mean, x.grad_std, x.grad_max,
            x.grad_zero_fraction, x.grad_non_finite, x.grad_zero_units, x.grad_histogram, x.backward_grad_norm,
            x.carried_grad_norm, x.weight_state, x.weight_norm, x.weight_mean, x.weight_std, x.weight_max,
            x.weight_unit_spread, x.weight_similarity, x.weight_histogram, x.update_norm, x.update_ratio,
            x.update_shrink, x.stalled_fraction
        FROM gradhealth_parameter_rows x
        JOIN {STREAMS} s ON s.run_id = x.run_id AND s.stream = x.stream
        LEFT JOIN gradhealth_run_rows r ON r.run_id = x.run_id
        WHERE r.deleted IS NOT TRUE""",
    "gradhealth_activations": f"""
        SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, s.attempt, s.model, s.optimizer, x.step,
            x.layer, x.state, x.mean, x.std, x.max, x.zero_fraction, x.non_finite, x.units, x.samples, x.unit_range,
            x.dead_fraction, x.saturated_fraction, x.histogram, x.grad_state, x.grad_norm
        FROM gradhealth_activation_rows x
        JOIN {STREAMS} s ON s.run_id = x.run_id AND s.stream = x.stream
        LEFT JOIN gradhealth_run_rows r ON r.run_id = x.run_id
        WHERE r.deleted IS NOT TRUE""",
    "gradhealth_findings": """
        SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, x.position, x.rule, x.severity, x.layer,
            x.step, x.message, x.advice, x.last_good_checkpoint, x.first_bad_checkpoint, x.last_good_url,
            x.first_bad_url, x.attempt, x.model, x.optimizer
        FROM gradhealth_finding_rows x JOIN gradhealth_run_rows r ON r.run_id = x.run_id
        WHERE NOT r.deleted""",
    "gradhealth_checkpoints": """
        SELECT x.run_id, r.run_name, r.experiment_id, r.experiment_name, x.position, x.step, x.uri, x.url, x.status,
            x.verified, x.action, x.host, x.path, x.time, x.attempt
        FROM gradhealth_checkpoint_rows x JOIN gradhealth_run_rows r ON r.run_id = x.run_id
        WHERE NOT r.deleted""",
}


def upgrade() -> None:
    for table, (key, spec) in TABLES.items():
        fields = [field.split(":") for field in spec.split()]
        columns = [sa.Column(name, TYPES[kind], nullable=name not in key.split()) for name, kind in fields]
        op.create_table(table, *columns, sa.PrimaryKeyConstraint(*key.split()))
    op.create_index("gradhealth_runs_by_experiment", "gradhealth_run_rows", ["experiment_id"])
    for view, query in VIEWS.items():
        op.execute(f"CREATE VIEW {view} AS {query}")
