"""What a run's own record says, apart from any baseline. Small, and kept in the store until new rows come."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from ..records import SAVES, Event, Row
from . import loading, rules
from .findings import INFO, Finding, Harm
from .reader import Reader
from .training import Training

FEWEST_STEPS = 3  # before a run with no finding is called healthy


@dataclass
class Profile:
    findings: list[Row] = field(default_factory=list)  # of every attempt, each attempt's likeliest cause first
    streams: list[Row] = field(default_factory=list)  # rows of `STREAMS`, with a summary of each
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what the trainer lost, or the rules could not judge
    enough: bool = False
    steps: int = 0
    peak_lr: float | None = None
    final_loss: float | None = None
    recipe: str = ""  # equal for runs with the same step sizes and initial scales
    version: str = ""

    @property
    def attempt(self) -> int:
        return self.streams[-1]["attempt"] if self.streams else 0

    @property
    def latest_streams(self) -> list[Row]:
        return [stream for stream in self.streams if stream["attempt"] == self.attempt]

    @property
    def options(self) -> Row:
        return json.loads(self.streams[-1]["options"]) if self.streams else {"ignore": [], "baseline": []}

    @property
    def latest_findings(self) -> list[Row]:
        return [row for row in self.findings if row["attempt"] == self.attempt]

    @property
    def clean(self) -> bool:
        return self.enough and not self.gaps and all(row["severity"] == INFO for row in self.latest_findings)


@cache
def rules_version() -> str:
    """Changes with the code that judges, so that an upgrade judges stored runs again."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def profile_of(reader: Reader, run: Row) -> Profile:
    """`run` has been `filled`."""
    ended = run["end_time"] is not None
    version = f"{rules_version()} {ended}"
    if run["profile"] and (stored := Profile(**json.loads(run["profile"]))).version == version:
        return stored
    store, run_id = reader.store, run["run_id"]
    known = store.chunk_names(run_id)
    trainings = [loading.load(store, run_id, stream, ended) for stream in loading.streams_of(store, run_id)]
    profile = replace(summarise(trainings, store.rows(SAVES, [run_id])), version=version)
    run["profile"] = json.dumps(asdict(profile))
    if store.chunk_names(run_id) == known:  # else rows came meanwhile
        store.update_runs([{"run_id": run_id, "profile": run["profile"]}])
    return profile


def summarise(trainings: Sequence[Training], saves: Sequence[Row] = ()) -> Profile:
    trainings = [training for training in trainings if len(training.steps)]
    if not trainings:
        return Profile()
    profile = Profile()
    latest = [training for training in trainings if training.stream["attempt"] == trainings[-1].stream["attempt"]]
    for training in trainings:
        stream, shapes = training.stream, training.weights["shape"].tolist()
        extent = {"steps": training.length, "last_time": training.steps["time"].max()}
        profile.streams.append(stream | extent | {"shapes": dict(Counter(shapes))})
        if training.findings is None:
            training.others = [t for t in trainings if t is not training and t.stream["attempt"] == stream["attempt"]]
            training.saves = [row for row in saves if row["stream"] == stream["stream"]]
            found = rules.judge(training, json.loads(stream["options"])["ignore"])
            training.findings, training.others = [finding_row(finding, training) for finding in found], []
        profile.findings += training.findings
    profile.findings.sort(key=lambda row: (-row["attempt"], row["severity"] == INFO))
    main = max(latest, key=lambda training: len(training.steps))
    profile.steps = main.length
    profile.enough = profile.steps >= FEWEST_STEPS and bool(main.steps["grad_state"].ne("unavailable").any())
    profile.peak_lr, profile.final_loss = _number(main.steps["lr"].max()), _number(main.final_loss)
    profile.recipe = _recipe(main)
    profile.notes = list(dict.fromkeys(note for training in latest for note in _notes(training)))
    profile.gaps = list(dict.fromkeys(gap for training in latest for gap in _gaps(training)))
    return profile


def finding_row(finding: Finding, training: Training) -> Row:
    steps, stream = training.steps, training.stream
    # The time of the first update that counts against a checkpoint.
    before = np.clip(np.searchsorted(steps["step"], finding.step) - (finding.harm == Harm.WEIGHTS), 0, len(steps) - 1)
    where = {name: stream[name] for name in ("stream", "attempt", "model", "optimizer")}
    return asdict(finding) | where | {"layers": [], "time": float(steps["time"].iloc[before])}


def _number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def _recipe(training: Training) -> str:
    rates = training.steps["lr"].to_numpy()[np.linspace(0, len(training.steps) - 1, 9).astype(int)]
    scales = training.parameter("weight_std").head(1).to_numpy()
    scale = np.exp(np.log(scales[scales > 0]).mean()) if (scales > 0).any() else 0.0
    # Coarse, so that a new seed rarely changes it.
    return json.dumps([training.stream["optimizer"], [f"{rate:.2g}" for rate in rates], round(np.log2(scale or 1))])


def _notes(training: Training) -> list[str]:
    return [f"Not recorded, so not judged: {event.text}." for event in training.events_of(Event.UNSEEN)]


def _gaps(training: Training) -> list[str]:
    lost: dict[str, float] = {}
    for event in training.events_of(Event.DROPPED):
        lost[event.text] = lost.get(event.text, 0) + event.value
    gaps = [f"{count:,.0f} rows were dropped: {reason}" for reason, count in lost.items()]
    gaps += [f"{event.text} were not recorded" for event in training.events_of(Event.UNSEEN_STEPS)]
    gaps += [f"recording met an internal error in {event.text}" for event in training.events_of(Event.FAULT)]
    return gaps + [f"the rule {name} met an internal error" for name in training.failed_rules]
