"""A rule is a function with a docstring, and `@rule` is all that there is to registering it."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..findings import Evidence, Finding, Harm, Stage


@dataclass(frozen=True)
class Rule:
    name: str
    stage: Stage
    evidence: Evidence
    check: Callable[[Any], Iterable[Finding]]
    compares: bool
    harm: Harm

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.check) or ""


RULES: dict[str, Rule] = {}


def rule(
    name: str, stage: Stage, evidence: Evidence = Evidence.INFERRED, *, compares: bool = False, harm: Harm = Harm.UPDATE
) -> Callable[[Any], Any]:
    """The function takes a `History`, or a `BaselineComparison` if it `compares`, and yields findings.

    The stage and the evidence give its findings their place among others. The docstring goes into the docs.
    """

    def register(check: Any) -> Any:
        RULES[name] = Rule(name, stage, evidence, check, compares, harm)
        return check

    return register
