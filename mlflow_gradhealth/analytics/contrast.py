"""What changed between a training and its baselines, and how it came out."""

from functools import cached_property

import numpy as np
import pandas as pd

from . import init_changes, outcome, signs, step_changes
from .alignment import Alignment
from .outcome import Outcome

_OTHER_LOSS = 3  # a ratio of first losses that no other seed gives


class Contrast(Alignment):
    @cached_property
    def init_change(self) -> init_changes.InitChange | None:
        return init_changes.of_init(self)

    @cached_property
    def step_change(self) -> step_changes.StepChange | None:
        return step_changes.of_rate(self) or step_changes.of_effective_step(self, self.init_change)

    @cached_property
    def other_loss(self) -> bool:
        """Whether the same initial weights give quite another loss: it is another function, or of other data."""
        start, starts = self.training.start_loss, [other.start_loss for other in self.baselines]
        if self.training.first_step != self.since or min(starts) <= 0 or not 0 < start < np.inf:
            return False
        if self.init_change and not (self.step_change and self.step_change.effective):
            return False
        return not min(starts) / _OTHER_LOSS < start < _OTHER_LOSS * max(starts)

    @cached_property
    def outcome(self) -> Outcome | None:
        t = self.training
        if self.until - self.since + 1 < outcome.FEWEST_STEPS and not t.broke:
            return None
        trained = outcome.by_training(t, self.baselines, self.until, self.other_loss)
        if t.broke_at is not None and t.broke_at <= self.until:
            return trained
        result = (not t.others and outcome.by_validation(self.run, self.runs)) or trained
        # A fault may begin after the baselines end; then their end is the best that is known of them.
        if result and not result.worse and trained and t.last_step > self.until and not self.other_loss:
            final = np.nan if t.broke else t.final_loss
            late = Outcome("final training loss", final, trained.theirs, 2 * trained.margin, trained.start)
            return late if late.worse and not trained.worse else result
        return result

    @cached_property
    def layers(self) -> pd.DataFrame:
        """One row for each layer with weights, by its largest parameter."""
        t, weights = self.training, self.training.weights
        names = weights.index[weights.index.isin(list(t.main_parameters.values()))]
        twins = [self.pairs[-1].get(name) for name in names]
        frame = pd.DataFrame({"layer": weights.loc[names, "layer"], "parameter": names})
        frame["baseline_layer"] = [twin and self.baselines[-1].layer_of(twin) for twin in twins]
        frame["init_std"] = t.initial["weight_std"]
        frame["baseline_init_std"] = self.their_initial("weight_std").mean(axis=1)
        for column in ("grad_norm", "update_ratio"):
            frame[column] = signs.median(t.parameter(column).loc[self.since : self.until])
            typical = [signs.median(grid.loc[self.since : self.until]) for grid in self.theirs(column)]
            frame[f"baseline_{column}"] = pd.concat(typical, axis=1).mean(axis=1)
        return frame.reset_index(drop=True)
