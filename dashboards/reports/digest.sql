-- Unhealthy runs
-- Each flagged run that was active in the span, with its likeliest cause. The worst and latest come first.
SELECT r.run_name, r.status, f.rule, f.layer, f.step, r.experiment_name, r.last_time, r.run_id, r.url,
    f.message, f.advice, f.last_good_checkpoint, f.last_good_url, f.first_bad_checkpoint, f.first_bad_url
FROM gradhealth_runs r
JOIN gradhealth_findings f ON f.run_id = r.run_id AND f.position = (
    SELECT MIN(position) FROM gradhealth_findings WHERE run_id = r.run_id AND severity <> 'info'
)
WHERE r.last_time >= :since AND r.start_time < :until
    AND (:experiment IS NULL OR :experiment IN (r.experiment_name, r.experiment_id))
ORDER BY r.status = 'critical' DESC, r.last_time DESC, r.run_id
