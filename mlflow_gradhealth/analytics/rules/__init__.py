"""Pure functions from a record to findings, and the order in which findings are told."""

import importlib
import pkgutil
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from ...config import matches
from ...errors import report_fault
from ..findings import INFO, TOGETHER, Finding
from ..training import Training
from .registry import RULES, Rule

__all__ = ["RULES", "apply", "judge", "ordered"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)


def judge(training: Training, ignore: Collection[str] = ()) -> list[Finding]:
    # After a NaN everything is NaN, which would only mislead the other rules.
    sound = training if training.broke_at is None else training.until(training.broke_at)
    found = [
        finding
        for rule in RULES.values()
        if not rule.compares
        for finding in apply(rule, training if rule.name == "non-finite" else sound)
    ]
    return ordered(found, ignore)


def apply(rule: Rule, subject: object) -> list[Finding]:
    try:
        with np.errstate(all="ignore"):
            return [replace(f, rule=rule.name, step=int(f.step), harm=f.harm or rule.harm) for f in rule.check(subject)]
    except Exception as error:  # one rule's fault must not hide the findings of the others
        report_fault(f"the rule {rule.name}", error)
        if isinstance(subject, Training):
            subject.failed_rules.append(rule.name)
        return []


def ordered(findings: Iterable[Finding], ignore: Collection[str]) -> list[Finding]:
    """The likeliest root cause first, without its mere symptoms and without what the user silenced."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: RULES[finding.rule].rank):
        causes = [cause for cause in kept if cause.severity != INFO and cause.step <= finding.step + TOGETHER]
        if not any(finding.rule in RULES[cause.rule].explains for cause in causes):
            kept.append(finding)
    kept = [finding for finding in kept if not _ignored(finding, ignore)]
    start = min((finding.step for finding in kept if finding.severity != INFO), default=0)
    return sorted(kept, key=lambda finding: (finding.severity == INFO, finding.step > start + TOGETHER))


def _ignored(finding: Finding, ignore: Collection[str]) -> bool:
    patterns = [pattern or "*" for rule, _, pattern in (e.partition(":") for e in ignore) if rule == finding.rule]
    layers = finding.layers or [finding.layer or ""]
    return all(matches(layer, patterns) or matches(layer.partition(":")[0], patterns) for layer in layers)
