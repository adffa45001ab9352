"""What a Keras optimizer does to gradients, whatever the backend. Other optimizers do none of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from . import kinds


def inner(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def scales_loss(optimizer: Any) -> bool:
    """Whether it is the wrapper that skips non-finite steps."""
    return kinds.is_a(optimizer, "LossScaleOptimizer")


def loss_scale(optimizer: Any) -> Any:
    """The factor that the optimizer takes out of its gradients: a number, a variable or None."""
    if scales_loss(optimizer):
        return optimizer.dynamic_scale if optimizer.built else optimizer.initial_scale
    return getattr(optimizer, "loss_scale_factor", None)


def accumulation(optimizer: Any) -> int:
    return getattr(inner(optimizer), "gradient_accumulation_steps", None) or 1


def accumulator(optimizer: Any, variable: Any) -> Any:
    """The sum of the variable's gradients since the last update; None before the optimizer is built."""
    optimizer = inner(optimizer)
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)] if optimizer.built else None


def updates_done(optimizer: Any) -> int:
    return int(inner(optimizer)._iterations.numpy()) // accumulation(optimizer)


def clips(optimizer: Any) -> bool:
    return any(getattr(inner(optimizer), name, None) for name in ("clipnorm", "global_clipnorm", "clipvalue"))


def clipped_norm(optimizer: Any, norms: Sequence[float | None]) -> float | None:
    """The total norm of dense gradients after clipping by norm. None if the optimizer does not clip so."""
    present, optimizer = [norm for norm in norms if norm is not None], inner(optimizer)
    if limit := getattr(optimizer, "clipnorm", None):
        return math.hypot(*(min(norm, limit) for norm in present)) if math.isfinite(sum(present)) else math.nan
    if limit := getattr(optimizer, "global_clipnorm", None):
        return float(min(math.hypot(*present), limit)) if math.isfinite(sum(present)) else math.nan
    return None


def settings(optimizer: Any) -> dict[str, object]:
    """Its plain public attributes, which is where Keras keeps them. A v1 optimizer puts an underscore first."""
    v1 = not kinds.is_a(optimizer := inner(optimizer), "BaseOptimizer")
    found = {name.lstrip("_") if v1 else name: value for name, value in getattr(optimizer, "__dict__", {}).items()}
    return {name: v for name, v in found.items() if isinstance(v, (int, float)) and name[0] != "_" and name != "built"}


def weight_decay(optimizer: Any, variables: Mapping[int, Any]) -> dict[int, float]:
    optimizer = inner(optimizer)
    if not kinds.is_a(optimizer, "BaseOptimizer"):
        return {}
    if not isinstance(decay := optimizer.weight_decay or 0.0, (int, float)):
        return {}
    spared = getattr(optimizer, "_is_excluded_from_weight_decay", lambda _: False)
    return {key: 0.0 if not decay or spared(variable) else float(decay) for key, variable in variables.items()}
