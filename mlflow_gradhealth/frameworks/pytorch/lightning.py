"""Lightning: its `MLFlowLogger`'s run, its checkpoints, and the trial runs of its tuner."""

import os
import re
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ...errors import guarded
from ...recording.session import Session
from ...tracking.server import RunAddress
from .libraries import when_ready
from .saving import FEATURE, Saving

# The same code is published twice.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def install(saving: Saving) -> None:
    hooks = saving.session.hooks
    for trainers, fabric in _PACKAGES.items():
        when_ready(hooks, trainers, partial(_patch_trainer, saving.session))
        when_ready(hooks, f"{fabric}.plugins.io.torch_io", partial(_patch_files, saving))


def _patch_trainer(session: Session, package: ModuleType) -> None:
    def run_stage(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (address := _logger_run(trainer)) is None:
            return original(trainer, *args, **kwargs)
        with session.runs.directed_to(address):
            return original(trainer, *args, **kwargs)

    def unrecorded(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with session.claim():
            return original(*args, **kwargs)

    # Not `fit`: MLflow's autolog patches that, and two patches there undo each other.
    session.hooks.wrap(package.Trainer, "_run_stage", run_stage, "Recording into the run of Lightning's logger")
    # These drive the model to divergence on purpose, and then put its weights back.
    tuning, callbacks = "Leaving out Lightning's tuner", package.callbacks
    session.hooks.wrap(callbacks.LearningRateFinder, "lr_find", unrecorded, tuning)
    session.hooks.wrap(callbacks.BatchSizeFinder, "scale_batch_size", unrecorded, tuning)


@guarded
def _logger_run(trainer: Any) -> RunAddress | None:
    for logger in trainer.loggers:
        if any(kind.__name__ == "MLFlowLogger" for kind in type(logger).__mro__) and (run_id := logger.run_id):
            uri = str(logger._tracking_uri)
            relative = re.match(r"sqlite:///(?![/:]|\w:)", uri)  # the script may change its folder
            return RunAddress(f"sqlite:///{os.path.abspath(uri[relative.end() :])}" if relative else uri, run_id)
    return None


def _patch_files(saving: Saving, module: ModuleType) -> None:
    # Lightning gives `torch.save` a buffer, so only here is the path known.
    def saved(_: None, io: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.isfile(path):
            saving.saved(Path(path), saving.holds_weights(checkpoint))

    saving.session.hooks.after(module.TorchCheckpointIO, "save_checkpoint", saved, FEATURE)
