"""Runs other tools, with their defaults and as their READMEs say, on a case of the corpus that knows nothing of them.

Install them first: `pip install torchmortem==0.1.1 trainscope==1.8.1`.
"""

import contextlib
import json
import sys
import tempfile

from .corpus import Case
from .recording import RESULTS


class Torchmortem:
    def __init__(self, model, optimizer, folder):
        from torchmortem import Autopsy

        self._autopsy = Autopsy(model, optimizer=optimizer)
        self._autopsy._atexit_registered = True  # it would write a report into the working folder at exit
        self._autopsy.attach()

    def before_update(self, loss):
        pass

    def after_update(self, loss):
        self._autopsy.step(loss=loss)

    def finish(self):
        self._autopsy.detach()
        return [finding.detector for finding in self._autopsy.get_report().findings if finding.severity > 0]


class Trainscope:
    def __init__(self, model, optimizer, folder):
        from trainscope import TrainScope
        from trainscope.core.config import TrainScopeConfig

        self._scope = TrainScope(model, optimizer, config=TrainScopeConfig(run_dir=folder)).attach()
        self._spikes = []

    def before_update(self, loss):
        if self._scope.step(loss):
            self._spikes = ["spike"]

    def after_update(self, loss):
        pass

    def finish(self):
        self._scope.detach()
        return self._spikes


ADAPTERS = {"torchmortem": Torchmortem, "trainscope": Trainscope}
TOOLS = tuple(ADAPTERS)


def warnings(tool: str, case: Case, seed: int) -> list[str] | None:
    """What the tool warns of. None where it cannot be attached to the case, or fails on it."""
    kept = RESULTS / tool / f"{case.name.replace('/', '-')}@{seed}.json"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            found = _watch(ADAPTERS[tool], case, seed)
        except ImportError:
            raise
        except Exception as error:
            print(f"{tool} failed on {case.name}: {error!r:.200}", file=sys.stderr)
            found = None
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def _watch(adapter, case, seed):
    """Attach to each optimizer at its first step, with the modules that ran and hold its parameters."""
    from unittest import mock

    import torch
    from torch.optim import optimizer as optimizers

    watching, ran, losses, backward = {}, {}, [0.0], torch.autograd.backward

    def see_loss(loss, *args, **kwargs):
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            losses[0] = loss.item()
        return backward(loss, *args, **kwargs)

    def before(optimizer, *_):
        if optimizer not in watching:
            held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            model = max(reversed(ran), key=lambda module: len(held.intersection(module.parameters())))
            watching[optimizer] = adapter(model, optimizer, tempfile.mkdtemp(dir=folder))
        watching[optimizer].before_update(losses[0])

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.enter_context(mock.patch.object(torch.autograd, "backward", see_loss))
        for handle in (
            torch.nn.modules.module.register_module_forward_hook(lambda module, *_: ran.setdefault(module)),
            optimizers.register_optimizer_step_pre_hook(before),
            optimizers.register_optimizer_step_post_hook(lambda own, *_: watching[own].after_update(losses[0])),
        ):
            stack.callback(handle.remove)
        case.train(seed)
        return [warning for tool in watching.values() for warning in tool.finish()]
