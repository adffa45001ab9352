-- Unhealthy runs
-- Each flagged run that was active in the span, or whose verdict came in it, with its likeliest cause. Then each run
-- that cannot be judged because its record is not whole, unless it may just be training.
-- The worst and latest come first.
SELECT r.run_name, r.status, f.rule, f.layer, f.step, r.experiment_name, r.last_time, r.run_id, r.url,
    COALESCE(f.message, r.incomplete) AS message, f.advice,
    f.last_good_checkpoint, f.last_good_url, f.first_bad_checkpoint, f.first_bad_url
FROM gradhealth_runs r
LEFT JOIN gradhealth_findings f ON f.run_id = r.run_id AND f.position = (
    SELECT MIN(position) FROM gradhealth_findings WHERE run_id = r.run_id AND severity <> 'info'
)
WHERE (
        f.run_id IS NOT NULL
        OR r.incomplete IS NOT NULL AND (
            r.end_time IS NOT NULL OR r.steps = 0 OR r.tagged_status IN ('warning', 'critical')
        )
    )
    AND r.start_time < :until AND (
        r.last_time >= :since
        OR r.run_id IN (SELECT run_id FROM gradhealth_origins WHERE changed_time > :changed_since)
    )
    AND (:experiment IS NULL OR :experiment IN (r.experiment_name, r.experiment_id))
ORDER BY r.status = 'critical' DESC, r.status = 'warning' DESC, r.last_time DESC, r.run_id
