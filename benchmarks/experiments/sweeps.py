"""The shape that the three sweeps share: rates at the default initial scale, then scales at a good rate."""

import random
from collections.abc import Callable, Sequence

from .common import Experiment, Record, Run, Task, recipe_of

SEEDS = (0, 1)


def rates_and_scales(
    record: Record,
    name: str,
    train: Callable[..., float],
    task: Task,
    rates: Sequence[float],
    good_rate: float,
    scales: Sequence[float],
) -> Experiment:
    def runs(lr: float, scale: float) -> list[Run]:
        settings = {"lr": lr, "init_scale": scale}
        return [record(f"{name}/lr={lr:g},scale={scale:g}@{seed}", train, settings, seed=seed) for seed in SEEDS]

    by_rate = [run for lr in sorted(rates) for run in runs(lr, 1)]
    by_scale = [run for scale in sorted(scales) for run in runs(good_rate, scale)]
    rising = by_rate + by_scale
    orders = {
        "shuffled": random.Random(name).sample(rising, len(rising)),
        "rising": rising,
        "falling": by_rate[::-1] + by_scale[::-1],
    }
    return Experiment(orders, task, usual=recipe_of({"lr": good_rate, "init_scale": 1}))
