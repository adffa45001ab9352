"""TensorFlow. Nothing is added to the user's graphs, models or optimizers.

An eager step is read as it runs. Of a traced one we only take notes; when it is called, a copy that also returns
its gradients runs in its place (`programs`). A v1 graph is asked for more fetches.
"""

from ...capture.autologger import Autologger


def install(autologger: Autologger) -> None:
    import tensorflow as tf

    from ..keras.loop import loop_of
    from . import programs, saving, tapes, v1

    loop = loop_of(autologger)
    tapes.install(loop)
    programs.install(loop)
    v1.install(loop)
    saving.install(loop)
    # Not `__init__`, which subclasses often leave out. These are called to keep a variable, and to list them all.
    for name in ("_track_trackable", "_flatten"):
        autologger.hooks.after(tf.Module, name, loop.met, "Finding TensorFlow modules")
    autologger.watchers.append(lambda model: isinstance(model, tf.Module) and loop.models.watch(model))
