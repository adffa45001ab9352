"""Transformers, PEFT and Accelerate. They train through plain PyTorch, but a checkpoint of theirs is a folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .libraries import when_ready
from .saving import FEATURE, Saving


def install(saving: Saving) -> None:
    hooks = saving.autologger.hooks

    def saves(owner: type, *names: str) -> None:
        for name in names:
            hooks.wrap(owner, name, saving.saving_folder, FEATURE)

    def loads(owner: type, name: str, model_of: Callable[..., Any]) -> None:
        hooks.wrap(owner, name, partial(saving.loading_folder, model_of), FEATURE)

    def models(module: ModuleType) -> None:
        saves(module.PreTrainedModel, "save_pretrained")
        loads(module.PreTrainedModel, "from_pretrained", _built)
        hooks.after(module, "safe_open", lambda _, file, *a, **k: saving.reading(Path(file)), FEATURE)

    def trainer(module: ModuleType) -> None:
        saves(module.Trainer, "_save_checkpoint", "_save")
        loads(module.Trainer, "_load_from_checkpoint", lambda _, trainer, *a: trainer.model)

    def adapters(module: ModuleType) -> None:
        saves(module.PeftModel, "save_pretrained")
        loads(module.PeftModel, "load_adapter", lambda _, model, *a: model)

    def accelerator(module: ModuleType) -> None:
        saves(module.Accelerator, "save_state", "save_model")
        loads(module.Accelerator, "load_state", lambda *_: None)

    when_ready(hooks, "transformers.modeling_utils", models)
    when_ready(hooks, "transformers.trainer", trainer)
    when_ready(hooks, "peft.peft_model", adapters)
    when_ready(hooks, "accelerate.accelerator", accelerator)


def _built(result: Any, *args: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
