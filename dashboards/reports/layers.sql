-- Layers that fail most often
-- For each experiment, the layers in which faults began, and the commonest fault of each.
WITH faults AS (
    SELECT r.experiment_name, f.layer, f.rule, f.severity, r.run_id, r.last_time
    FROM gradhealth_runs r
    JOIN gradhealth_findings f ON f.run_id = r.run_id
    WHERE f.severity <> 'info' AND f.layer <> ''
        AND r.start_time < :until AND (
            r.last_time >= :since
            OR r.run_id IN (SELECT run_id FROM gradhealth_origins WHERE changed_time > :changed_since)
        )
        AND (:experiment IS NULL OR :experiment IN (r.experiment_name, r.experiment_id))
), ranked AS (
    SELECT experiment_name, layer, rule,
        ROW_NUMBER() OVER (PARTITION BY experiment_name, layer ORDER BY COUNT(*) DESC, rule) AS place
    FROM faults
    GROUP BY experiment_name, layer, rule
)
SELECT f.layer, f.experiment_name, COUNT(DISTINCT f.run_id) AS runs,
    COUNT(DISTINCT CASE WHEN f.severity = 'critical' THEN f.run_id END) AS critical,
    k.rule AS commonest_rule, MAX(f.last_time) AS last_time
FROM faults f
JOIN ranked k ON k.experiment_name = f.experiment_name AND k.layer = f.layer AND k.place = 1
GROUP BY f.experiment_name, f.layer, k.rule
ORDER BY runs DESC, critical DESC, f.experiment_name, f.layer
