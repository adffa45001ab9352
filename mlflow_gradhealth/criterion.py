"""What makes one run better than another: the user's `metric`, its `mode` and the `tolerance`."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

from .errors import OptionError

MODES = ("min", "max")
# Words in a metric's key that leave no doubt about its mode.
_WORDS = {
    "min": "loss error err mse rmse mae mape nll perplexity ppl bpc wer cer fid regret",
    "max": "acc accuracy f1 auc auroc precision recall iou miou dice bleu rouge r2 psnr ssim ndcg reward return rew",
}
_MOST_KEYS = 40


@dataclass(frozen=True)
class Criterion:
    metric: str | None = None
    mode: str | None = None
    tolerance: Any = None  # a number, unless an experiment's tag is mistyped: see `problem`

    NAMES: ClassVar = ("metric", "mode", "tolerance")

    @classmethod
    def checked(cls, metric: object, mode: object, tolerance: object) -> "Criterion":
        """From the arguments of a public call."""
        if metric is not None and not (isinstance(metric, str) and metric):
            raise OptionError(f"metric must be the key of an MLflow metric, such as 'val_accuracy', not {metric!r}.")
        if mode is not None and not (isinstance(mode, str) and mode in MODES):
            raise OptionError(f"mode must be 'min' or 'max', not {mode!r}.")
        if tolerance is not None and not _is_tolerance(tolerance):
            raise OptionError(f"tolerance must be a number from 0, in the metric's units, not {tolerance!r}.")
        return cls(metric, mode, None if tolerance is None else float(tolerance))  # type: ignore[arg-type]

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Criterion":
        """From a record, or from an experiment's tags, which are text."""
        metric, mode, tolerance = map(options.get, cls.NAMES)
        if isinstance(tolerance, str) and re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", tolerance):
            tolerance = float(tolerance)
        return cls(metric, mode and mode.lower(), tolerance)

    def over(self, default: "Criterion") -> "Criterion":
        """The mode and the tolerance of another metric do not carry over."""
        if self.metric and self.metric != default.metric:
            return self
        tolerance = default.tolerance if self.tolerance is None else self.tolerance
        return Criterion(default.metric, self.mode or default.mode, tolerance)

    @property
    def sign(self) -> int:
        """-1 if more is better."""
        return -1 if self.metric and (self.mode or _mode_of(self.metric)) == "max" else 1

    @property
    def problem(self) -> str | None:
        """Why no run can be judged by it, if none can."""
        if self.mode not in (None, *MODES):
            return f"The experiment's tag gradhealth.mode must be min or max, not {self.mode!r}."
        if self.tolerance is not None and not _is_tolerance(self.tolerance):
            return f"The experiment's tag gradhealth.tolerance must be a number from 0, not {self.tolerance!r}."
        if self.metric and not (self.mode or _mode_of(self.metric)):
            return f"Say whether more of {self.metric!r} is better: mode='max' or 'min', or the tag gradhealth.mode."
        if self.mode == "max" and not self.metric:
            return "mode='max' needs a metric: without one a loss is compared, and less is better."
        return None

    def missing_from(self, run_id: str, metrics: str | None) -> str | None:
        """A sentence, if the run never logged the metric. `metrics` is the JSON of its last values."""
        if not self.metric or self.metric in (keys := sorted(json.loads(metrics or "{}"))):
            return None
        more = f" and {len(keys) - _MOST_KEYS:,} more" if len(keys) > _MOST_KEYS else ""
        has = f"Its metrics are {', '.join(keys[:_MOST_KEYS])}{more}." if keys else "It logged no metric of its own."
        return f"Run {run_id} never logged the metric {self.metric!r}. {has}"


def _is_tolerance(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _mode_of(key: str) -> str | None:
    words = {word.removesuffix("s") for word in re.split(r"[^a-z0-9]+", key.lower())}
    modes = [mode for mode, known in _WORDS.items() if words & {word.removesuffix("s") for word in known.split()}]
    return modes[0] if len(modes) == 1 else None
