"""Follows a training loop through its backward passes and optimizer steps."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_hooks

from ...errors import guarded
from ...hooks import Around, register
from ...recording.session import Session
from . import internals, tensors
from .compiling import uncompiled
from .follower import Follower
from .forward import ForwardWatch
from .inspection import Inspection
from .job import Job
from .passes import Passes
from .peers import Peers
from .trainee import Trainee
from .unstepped import Unstepped

_INSPECTED_PASSES = 2  # of a step that accumulates


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.passes = Passes()
        self.scale: tensors.Number = 1.0  # that a loss scaler has just applied
        self.depth = 0  # optimizers that wrap others fire the hooks again
        self.in_closure = False
        self.steps = 0
        self.last: weakref.ref[Trainee] | None = None


class Loop:
    def __init__(self, session: Session, forward: ForwardWatch, job: Job) -> None:
        self.session, self.forward, self.job = session, forward, job
        self.reloaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._met: Counter[str] = Counter()
        self._watched: list[weakref.ref[nn.Module]] = []
        self._forget()
        hooks = session.hooks
        hooks.wrap(torch.autograd, "backward", self._backward, "Seeing the loss", uncompiled)
        hooks.after(Optimizer, "load_state_dict", lambda _, it, *a, **k: self.reloaded.add(it), "Noticing a resume")
        for add, hook in (
            (optimizer_hooks.register_optimizer_step_pre_hook, self._before_step),
            (optimizer_hooks.register_optimizer_step_post_hook, self._after_step),
        ):
            hooks.on_remove(register(add, hook, shell=internals.never_compiled).remove)
        session.on_flush.append(self._hand_over)
        job.on_leave.append(self._hand_over_steps)
        session.on_fork.append(self._forget)
        session.watchers.append(self._watch)

    def _forget(self) -> None:
        self.thread = _PerThread()
        self._trainees: dict[int, Trainee] = {}  # by the optimizer's id, while it lives
        self._unstepped: dict[int, Unstepped] = {}  # by thread

    def trainee(self, optimizer: Optimizer) -> Trainee:
        key = id(optimizer)
        if key not in self._trainees:
            self._trainees[key] = (Trainee if self.job.writes(settle=True) else Follower)(self, optimizer)
            weakref.finalize(optimizer, self._retire, key).atexit = False
        return self._trainees[key]

    def peers(self, held: Sequence[Tensor], count: int) -> Peers | None:
        if self.job.mailbox is None:
            return None
        return Peers(self.job, held, count, self.session.options.log_every_n_steps, self._met)

    def _retire(self, key: int) -> None:
        if trainee := self._trainees.pop(key, None):
            guarded(trainee.hand_over)()

    def trained_ids(self, besides: Trainee | None) -> set[int]:
        """Parameters of the other optimizers that have stepped."""
        return {key for trainee in list(self._trainees.values()) if trainee is not besides for key in trainee.ids}

    def watched(self) -> list[nn.Module]:
        return _alive(self._watched)

    def _watch(self, model: object, optimizer: object) -> bool:
        if not isinstance(model, nn.Module):
            return False
        self._watched = [weakref.ref(module) for module in (model, *self.watched())]
        return True

    def _hand_over_steps(self) -> None:
        for trainee in list(self._trainees.values()):
            trainee.hand_over()

    def _hand_over(self) -> None:
        self._hand_over_steps()
        running = {thread.ident for thread in threading.enumerate()}
        for ident in [ident for ident in list(self._unstepped) if ident not in running]:
            self._unstepped.pop(ident).commit()
        if unstepped := self._unstepped.get(threading.get_ident()):
            unstepped.commit()
            if self.session.existing() is None:  # the run is ending: let go of its parameters
                del self._unstepped[threading.get_ident()]
                self.thread.passes = Passes()

    def _backward(self, _: Any, /, *args: Any, **kwargs: Any) -> Around:
        # A nested call is reentrant checkpointing; under Keras, its own adapter records.
        if internals.backward_task() >= 0 or self.session.claimed():
            return
        roots = args[0] if args else kwargs.get("tensors")
        weighted = (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is not None
        roots = [roots] if isinstance(roots, Tensor) else roots if isinstance(roots, (list, tuple)) else []
        if roots and all(isinstance(root, Tensor) and root.requires_grad for root in roots):
            noted = self._before_backward(roots, weighted)
            yield None
            self._after_backward(*noted)

    def _before_backward(self, roots: Sequence[Tensor], weighted: bool) -> tuple[Passes, Inspection | None, bool]:
        thread, traced = self.thread, self.forward.thread
        if not thread.in_closure:
            thread.depth = 0  # a step that raised never reached our hook after it
        if unstepped := self._unstepped.get(threading.get_ident()):
            unstepped.before_backward()
        if thread.passes.readers or (unstepped and unstepped.certain):
            thread.passes = Passes()
        passes, last = thread.passes, unstepped or (thread.last and thread.last())
        passes.count += 1
        passes.scale, thread.scale = thread.scale, 1.0
        broken = self._note_losses(passes, [] if weighted else roots)
        trainees, me = list(self._trainees.values()), threading.get_ident()
        for trainee in trainees:
            if trainee.thread == me:  # another thread's may be in the middle of a step
                trainee.check_cleared()
        if not self.job.writes():
            return passes, None, False
        wanted = traced.fresh or not last or last.coming().detail
        traced.fresh, traced.backwards = False, traced.backwards + 1
        if not (broken or (wanted and len(passes.inspections) < _INSPECTED_PASSES)):
            return passes, None, False
        look = Inspection(roots, self.forward)
        reached = set(map(id, look.leaves))
        owners = [t for t in (*trainees, unstepped) if t and not reached.isdisjoint(t.ids)]
        if look.gathered:  # the graph ends in passing copies of the parameters
            look.leaves, owners = [], [last] if last else []
        if self.session.options.log_activations:
            look.read_functions()
        if probe := broken or not owners or any(owner.plan().probe for owner in owners):
            look.probe(broken)
        if look.leaves and not owners:
            self._start_unstepped(look.leaves)
            passes = self.thread.passes
        passes.inspections.append(look)
        return passes, look, probe

    def _note_losses(self, passes: Passes, roots: Sequence[Tensor]) -> bool:
        """Returns whether one of them is the first NaN or infinity."""
        losses = [tensors.number(root) for root in roots if root.numel() == 1 and tensors.readable(root)]
        passes.losses += losses
        if passes.broken or math.isfinite(sum([loss for loss in losses if type(loss) is float])):
            return False
        recording = self.session.existing()
        passes.broken = not (recording and recording.latest and recording.latest.broken)
        return passes.broken

    def _start_unstepped(self, leaves: list[Tensor]) -> None:
        if earlier := self._unstepped.get(threading.get_ident()):
            if not earlier.certain:
                return
            earlier.commit()
        parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        self._unstepped[threading.get_ident()] = Unstepped(self, (parameters or leaves)[::-1])

    def _after_backward(self, passes: Passes, look: Inspection | None, probe: bool) -> None:
        if look:
            look.finish()
            if probe:
                self.note_gradients(look.leaves)
        if (unstepped := self._unstepped.get(threading.get_ident())) and not self.thread.in_closure:
            latest = Passes(1, passes.losses[-1:], passes.scale, passes.broken, [look] if look else [])
            latest.backward_norms = passes.backward_norms
            unstepped.after_backward(latest)

    def note_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Keep the norms as they are now, before the script clips or clears them."""
        present = [parameter for parameter in parameters if tensors.readable(parameter.grad)]
        norms = tensors.norms([parameter.grad for parameter in present])
        self.thread.passes.backward_norms.update(zip(map(id, present), norms, strict=True))

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        thread = self.thread
        thread.depth += 1
        if thread.depth > 1 or self.session.claimed():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self.before_update(optimizer)
            return None
        measured = False

        def watched_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            nonlocal measured
            thread.in_closure = True
            try:
                result = closure(*closure_args, **closure_kwargs)
            finally:
                thread.in_closure = False
            if not measured:  # LBFGS calls again, at trial points
                measured = True
                self.before_update(optimizer)
            return result

        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched_closure}

    def _after_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        self.thread.depth = max(0, self.thread.depth - 1)
        if not self.thread.depth and not self.session.claimed():
            self.after_update(optimizer)

    @guarded
    def before_update(self, optimizer: Optimizer, skipped: bool = False) -> None:
        thread, trainee = self.thread, self.trainee(optimizer)
        thread.steps += 1
        trainee.thread = threading.get_ident()
        self.forward.thread.updates += 1
        if (unstepped := self._unstepped.pop(threading.get_ident(), None)) and unstepped.certain:
            unstepped.commit()
        if id(trainee) in thread.passes.readers:
            thread.passes = Passes()
        thread.passes.readers.add(id(trainee))
        thread.last = weakref.ref(trainee)
        trainee.before_update(thread.passes, skipped)

    @guarded
    def after_update(self, optimizer: Optimizer) -> None:
        passes, trainee = self.thread.passes, self.trainee(optimizer)
        passes.readers.add(id(trainee))
        for look in passes.inspections:
            look.leaves = []
        self.forward.listeners = []
        trainee.after_update()


def _alive(references: Sequence[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]
