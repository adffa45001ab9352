"""Notices the models and weights that Keras saves and loads, `ModelCheckpoint`'s and MLflow's among them."""

import os
from pathlib import Path
from typing import Any

import keras
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

from . import checksums, kinds, optimizers
from .loop import Loop

_FEATURE = "Noticing Keras checkpoints"


def install(loop: Loop) -> None:
    hooks = loop.autologger.hooks

    def saved(_: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if (found := _files(filepath)) and getattr(model, "weights", None):
            contents = checksums.contents(loop.arrays, model.weights)
            loop.autologger.checkpoints.saved(*found, contents=contents, shard=_is_sharded(found[1]))

    def loaded(model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if (found := _files(filepath)) and kinds.is_a(model, "Layer"):
            weights = [weight for weight in model.weights if "float" in str(weight.dtype)]
            optimizer = getattr(model, "optimizer", None)
            step = optimizers.updates_done(optimizer) if kinds.is_a(optimizer, "BaseOptimizer") else 0
            values = (loop.arrays.read([weight])[0] for weight in weights)
            loop.loads.loaded(loop.arrays, found[0], values, found[1], step or None, model, _is_sharded(found[1]))

    def loaded_into(_: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        loaded(model, filepath)

    def loaded_legacy(_: Any, group: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        loaded(model, group.file.filename)

    # `EarlyStopping` keeps the best weights so.
    hooks.after(keras.Layer, "get_weights", lambda *_: loop.autologger.checkpoints.copied(), _FEATURE)
    hooks.after(saving_lib, "save_model", saved, _FEATURE)
    hooks.after(saving_lib, "save_weights_only", saved, _FEATURE)
    hooks.after(legacy_h5_format, "save_model_to_hdf5", saved, _FEATURE)
    hooks.after(saving_lib, "load_model", loaded, _FEATURE)
    hooks.after(saving_lib, "load_weights_only", loaded_into, _FEATURE)
    hooks.after(legacy_h5_format, "load_weights_from_hdf5_group", loaded_legacy, _FEATURE)
    hooks.after(legacy_h5_format, "load_weights_from_hdf5_group_by_name", loaded_legacy, _FEATURE)


def _is_sharded(path: Path | None) -> bool:
    return path is not None and path.suffix == ".json"


def _files(target: Any) -> tuple[Path, Path | None] | None:
    """The local file that holds the weights, and what users load if that is something else."""
    if not isinstance(target, (str, os.PathLike)):
        return None
    path = Path(target)
    if path.name.endswith((".weights.json", ".weights.h5")) and not (path.suffix == ".h5" and path.is_file()):
        stem = path.name.rpartition(".weights.")[0]
        shard = path.with_name(f"{stem}_00000.weights.h5")
        return (shard, path.with_suffix(".json")) if shard.is_file() else None
    if path.is_dir():
        return (inner, path) if (inner := path / "model.weights.h5").is_file() else None
    return (path, None) if path.is_file() else None
