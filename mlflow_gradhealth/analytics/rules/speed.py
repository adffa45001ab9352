"""The rule for steps that get slower."""

from collections.abc import Iterator

import numpy as np

from .. import features, wording
from ..findings import INFO, WARNING, Evidence, Finding, Harm, Stage
from ..history import History
from ..wording import num
from .registry import rule

_BLOCKS = 8  # stretches of the run whose typical step times are compared
_FEWEST_SIZES, _FEWEST_TIMES = 6, 100  # times are far noisier than counts of operations
_COMPILING = 2  # first steps, whose time goes into tracing and compiling
_GROWING = 0.9  # share of the counts at which the graph has grown
_SLOWER, _FAR_SLOWER = 1.2, 3  # the last stretch's step time over the first's
_STEADY_RISE = 0.1  # share of the first stretch's step time that each later one adds


@rule("step-slowdown", Stage.SYMPTOM, Evidence.CERTAIN, harm=Harm.NONE)
def step_slowdown(h: History) -> Iterator[Finding]:
    """Steps get steadily slower. It is a `warning` only if the graph is seen to grow with each of them."""
    sizes, seconds = h.finite("graph_size").iloc[1:], h.finite("step_time").iloc[_COMPILING:]
    parts = np.array_split(seconds.to_numpy(), _BLOCKS) if len(seconds) > 2 * _BLOCKS else []
    blocks = np.array([np.median(part) for part in parts])
    timing = ""
    if len(blocks) and blocks[-1] > _SLOWER * blocks[0]:
        timing = f" A step took {num(1000 * blocks[0])} ms at first, and now takes {num(1000 * blocks[-1])} ms."
    if len(sizes) >= _FEWEST_SIZES and h.lasted(features.LASTING):
        growth = np.diff(sizes) / np.diff(sizes.index)
        if (growth >= 1).mean() > _GROWING:
            yield Finding(
                WARNING,
                None,
                h.first_step,
                f"The graph grows by {num(float(np.median(growth)))} operations on each step, from "
                f"{sizes.iloc[0]:,.0f} to {sizes.iloc[-1]:,.0f}.{timing}",
                "build every operation once, before the loop, and detach what one step hands to the next.",
                reach=(),
            )
            return
    if len(seconds) >= _FEWEST_TIMES and _steadily_slower(blocks):
        message = f"Steps have grown steadily slower over {wording.count(h.length, 'step')}.{timing}"
        yield Finding(INFO, None, h.first_step, message, "look for a list, a cache or a graph that grows in the loop.")


def _steadily_slower(blocks: np.ndarray) -> bool:
    """Other work on the machine slows steps too, but not in every stretch, and to three times as long."""
    return bool((np.diff(blocks) > _STEADY_RISE * blocks[0]).all() and blocks[-1] > _FAR_SLOWER * blocks[0])
