-- Offending checkpoints
-- Each checkpoint whose weights a fault has harmed, and the one to keep instead.
SELECT r.run_name, c.step, c.uri AS checkpoint, c.url AS checkpoint_url, f.rule, f.step AS onset,
    f.last_good_checkpoint, f.last_good_url, r.experiment_name, r.run_id, r.url
FROM gradhealth_runs r
JOIN gradhealth_checkpoints c ON c.run_id = r.run_id AND c.status = 'bad'
LEFT JOIN gradhealth_findings f ON f.run_id = r.run_id AND f.position = (
    SELECT MIN(position) FROM gradhealth_findings WHERE run_id = r.run_id AND attempt = c.attempt
)
WHERE r.start_time < :until AND (
        r.last_time >= :since
        OR r.run_id IN (SELECT run_id FROM gradhealth_origins WHERE changed_time > :changed_since)
    )
    AND (:experiment IS NULL OR :experiment IN (r.experiment_name, r.experiment_id))
ORDER BY r.last_time DESC, r.run_id, c.position
