"""A rule is a function with a docstring, and `@rule` is all that there is to registering it."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..findings import Finding, Harm


@dataclass(frozen=True)
class Rule:
    name: str
    rank: int
    explains: frozenset[str]
    check: Callable[[Any], Iterable[Finding]]
    compares: bool
    harm: Harm

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.check) or ""


RULES: dict[str, Rule] = {}


def rule(
    name: str, *, rank: int, explains: str = "", compares: bool = False, harm: Harm = Harm.UPDATE
) -> Callable[[Any], Any]:
    """The function takes a `Training`, or a `Contrast` if it `compares`, and yields findings.

    Among findings that begin at about the same step, a lower `rank` is the likelier root cause. `explains` names the
    rules whose findings are only this one's symptoms, and are dropped when it fires. The docstring goes into the docs.
    """

    def register(check: Any) -> Any:
        RULES[name] = Rule(name, rank, frozenset(explains.split()), check, compares, harm)
        return check

    return register
