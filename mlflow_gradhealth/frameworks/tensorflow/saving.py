"""Notices what `tf.train.Checkpoint`, its manager and the v1 `Saver` write and read."""

import glob
import os
import re
from collections import deque
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import async_checkpoint_helper, checkpoint, checkpoint_context
from tensorflow.python.training.saver import Saver

from ...errors import guarded
from ...hooks import Around
from ..keras.loop import Loop
from .tensors import ARRAYS

_FEATURE = "Noticing TensorFlow checkpoints"
_OPTIMIZER_STATE = re.compile(r"OPTIMIZER_SLOT|optimizer\w*/(?!_trainable_variables)|/(Adam|Momentum|RMSProp)(_\d)?$")


def install(loop: Loop) -> None:
    hooks, checkpoints = loop.autologger.hooks, loop.autologger.checkpoints
    moments: deque[Any] = deque(maxlen=8)  # of checkpoints that are being written in the background

    def written(prefix: Any, *args: Any, **kwargs: Any) -> None:
        background = checkpoint_context.in_async_metrics_context()
        at = moments.popleft() if background and moments else None
        if (file := _data_file(prefix)) and _weights(tf.train.load_checkpoint(os.fspath(prefix))):
            checkpoints.saved(file, Path(prefix), shard=_is_shard(file), at=at)

    def checkpoint_written(prefix: Any, _: Any, file_prefix: Any, options: Any = None) -> None:
        if not (options and options.experimental_enable_async_checkpoint and tf.executing_eagerly()):
            written(prefix)

    def read(prefix: Any) -> None:
        if file := _data_file(prefix):
            reader = tf.train.load_checkpoint(os.fspath(prefix))
            loop.loads.loaded(
                ARRAYS, file, map(reader.get_tensor, _weights(reader)), Path(prefix), shard=_is_shard(file)
            )

    def handed_off(*args: Any, **kwargs: Any) -> Around:
        moments.append(guarded(checkpoints.moment)())
        yield None

    def checkpoint_read(_: Any, owner: Any, save_path: Any, *args: Any, **kwargs: Any) -> None:
        read(save_path)

    hooks.after(checkpoint.Checkpoint, "_write", checkpoint_written, _FEATURE)
    hooks.after(checkpoint.Checkpoint, "read", checkpoint_read, _FEATURE)
    for name in ("_write", "save"):
        hooks.wrap(async_checkpoint_helper.AsyncCheckpointHelper, name, handed_off, _FEATURE)
    hooks.after(Saver, "save", written, _FEATURE)
    hooks.after(Saver, "restore", lambda _, saver, sess, save_path: read(save_path), _FEATURE)


def _data_file(prefix: Any) -> Path | None:
    """The largest shard of a local checkpoint."""
    if not isinstance(prefix, (str, os.PathLike)):
        return None
    shards = glob.glob(f"{glob.escape(os.fspath(prefix))}.data-*-of-*")
    return Path(max(sorted(shards), key=os.path.getsize)) if shards else None


def _is_shard(file: Path) -> bool:
    return not file.name.endswith("-of-00001")


def _weights(reader: Any) -> list[str]:
    """Names of the floating-point tensors, an optimizer's own aside."""
    types = reader.get_variable_to_dtype_map()
    return [name for name in sorted(types) if types[name].is_floating and not _OPTIMIZER_STATE.search(name)]
