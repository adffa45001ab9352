-- Regressions
-- Runs that did worse than their baselines, and what changed.
SELECT r.run_name, f.severity, f.rule, f.layer, f.step, r.experiment_name, r.peak_lr, r.final_loss, r.last_time,
    r.run_id, r.url, f.message, f.advice, r.baselines, r.source_commit,
    f.last_good_checkpoint, f.last_good_url, f.first_bad_checkpoint, f.first_bad_url
FROM gradhealth_runs r
JOIN gradhealth_findings f ON f.run_id = r.run_id
WHERE f.rule IN ('lr-regression', 'init-regression', 'config-regression', 'gradient-regression') AND f.severity <> 'info'
    AND r.start_time < :until AND (
        r.last_time >= :since
        OR r.run_id IN (SELECT run_id FROM gradhealth_origins WHERE changed_time > :changed_since)
    )
    AND (:experiment IS NULL OR :experiment IN (r.experiment_name, r.experiment_id))
ORDER BY r.last_time DESC, r.run_id, f.position
