"""Follows a training loop through its backward passes and optimizer steps."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_hooks

from ...capture.autologger import Autologger
from ...errors import guarded
from ...hooks import Around, register
from ...records import Event
from . import graph, internals, tensors
from .forward import ForwardWatch
from .inspection import Inspection
from .job import Job
from .nonzero_rank import NonZeroRank
from .passes import BackwardPass, Pending, memory
from .recorder import Recorder
from .registry import alive
from .transfer import OnDevice
from .uncompiled import hidden, uncompiled
from .unstepped import Unstepped

_INSPECTED_PASSES = 2  # of a step that accumulates
_REPLAYED = "steps that are replayed from a CUDA graph"


class Thread:
    """What one thread has done since its last update."""

    def __init__(self) -> None:
        self.pending = Pending()
        self.unstepped: Unstepped | None = None
        self.scale: Tensor | None = None  # that a loss scaler has just applied
        self.unscaled: set[int] = set()  # ids of the optimizers whose gradients it has unscaled since
        self.depth = 0  # optimizers that wrap others fire the hooks again
        self.in_closure = False
        self.steps = self.backwards = self.backwards_at_step = 0
        self.has_copies = False  # an optimizer trains copies of the parameters that the passes reach


class Loop:
    def __init__(self, autologger: Autologger, forward: ForwardWatch, job: Job) -> None:
        self.autologger, self._forward, self._job = autologger, forward, job
        self._forget()
        hooks = autologger.hooks
        hooks.wrap(torch.autograd, "backward", self._backward, "Seeing the loss", uncompiled)
        for add, hook in (
            (optimizer_hooks.register_optimizer_step_pre_hook, self._before_step),
            (optimizer_hooks.register_optimizer_step_post_hook, self._after_step),
        ):
            hooks.on_remove(register(add, hook, shell=hidden).remove)
        autologger.on_flush.append(self._hand_over)
        autologger.on_fork.append(self._forget)
        autologger.on_change.append(self._replan)
        autologger.watchers.append(lambda model: isinstance(model, nn.Module) and forward.registry.watch(model))

    def _forget(self) -> None:
        self._threads: dict[int, Thread] = {}
        self._recorders: dict[int, Recorder] = {}  # by the optimizer's id, while it lives
        self._forward.registry.trained.clear()

    @property
    def thread(self) -> Thread:
        return self._threads.get(threading.get_ident()) or self._threads.setdefault(threading.get_ident(), Thread())

    def _recorder(self, optimizer: Optimizer) -> Recorder:
        if (recorder := self._recorders.get(id(optimizer))) is None:
            kind = Recorder if self._job.writes(settle=True) else NonZeroRank
            recorder = self._recorders[id(optimizer)] = kind(self.autologger, self._forward, self._job, optimizer)
            weakref.finalize(optimizer, self._retire, id(optimizer)).atexit = False
        return recorder

    def _retire(self, key: int) -> None:
        self._forward.registry.trained.pop(key, None)
        self._forward.want(id(self._recorders.pop(key, None)), False)

    def _replan(self) -> None:
        for recorder in [*self._recorders.values(), *(thread.unstepped for thread in list(self._threads.values()))]:
            if recorder:
                recorder.replan()

    def _hand_over(self) -> None:
        running = {thread.ident for thread in threading.enumerate()}
        for ident, thread in list(self._threads.items()):
            if ident not in running:
                del self._threads[ident]
            if thread.unstepped and ident not in running - {threading.get_ident()}:
                thread.unstepped.end()
                if ident not in running or self.autologger.active_run() is None:
                    self._drop_unstepped(thread)
                    thread.pending = Pending()

    def _drop_unstepped(self, thread: Thread) -> None:
        if unstepped := thread.unstepped:
            if unstepped.certain:
                unstepped.end()
            thread.unstepped = None
            self._forward.want(id(unstepped), False)

    # Backward passes.

    def _backward(self, _: Any, /, *args: Any, **kwargs: Any) -> Around:
        # A nested call is reentrant checkpointing; under Keras, its own adapter records.
        if internals.backward_task() >= 0 or self.autologger.claimed() or tensors.capturing():
            return
        roots = args[0] if args else kwargs.get("tensors")
        roots = [roots] if isinstance(roots, Tensor) else roots if isinstance(roots, (list, tuple)) else []
        for root in roots or [None]:
            if not (isinstance(root, Tensor) and root.requires_grad):
                return
        if (inputs := kwargs.get("inputs")) is not None and self._is_for_inputs(inputs):
            self._forward.thread.backwards += 1
            self._forward.deaf_to_gradients = True
            try:
                yield None
            finally:
                self._forward.deaf_to_gradients = False
            return
        thread, ident = self.thread, threading.get_ident()
        if unstepped := thread.unstepped:
            unstepped.after_update()  # any update that the script makes by hand has happened by now
        # Another thread's may be in the middle of a step.
        watched = [(r, r.held()) for r in (*self._recorders.values(), unstepped) if r and r.thread == ident]
        one, leaves = self._before_backward(
            thread, watched, roots, args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        )
        steps = thread.steps
        try:
            yield None
        except GeneratorExit:  # it raised, so no update will use it
            thread.pending.passes.remove(one)
            raise
        finally:
            one.running = False
            if one.inspection:
                one.inspection.finish()
        if thread.steps == steps:
            self._after_backward(thread, watched, one, roots, leaves)
        else:
            thread.pending.passes.clear()

    def _is_for_inputs(self, inputs: Any) -> bool:
        """Whether a pass is limited to tensors that nothing trains, as in an adversarial attack."""
        if not isinstance(inputs, (Tensor, list, tuple)):
            return False
        wanted = [inputs] if isinstance(inputs, Tensor) else inputs
        if any(isinstance(tensor, nn.Parameter) for tensor in wanted):
            return False
        return self._forward.registry.held_ids().isdisjoint(map(id, wanted))

    def _before_backward(
        self, thread: Thread, watched: list[tuple[Recorder, list[Tensor]]], roots: Sequence[Tensor], weights: Any
    ) -> tuple[BackwardPass, list[Tensor] | None]:
        """Gives the leaves of the graph too, if it was walked."""
        pending, traced, detail = thread.pending, self._forward.thread, False
        thread.depth *= thread.in_closure  # a step that raised never reached our hook after it
        for recorder, held in watched:
            plan = recorder.coming()
            recorder.clearing.before_backward(held, pending, plan.probe and plan.step > 0)
            detail |= plan.detail
        observed, traced.fresh = traced.fresh, False
        traced.backwards += 1
        thread.backwards += 1
        source = pending.source_of(roots, weights) if pending.passes else False
        one = BackwardPass(None, thread.scale)
        thread.scale, writes = None, self._job.writes()
        # This is the step's one wait for the device. It comes now, while the graph still shows where a NaN was born.
        if writes and weights is None and not source:
            losses = [tensors.number(root) for root in roots if root.numel() == 1 and tensors.readable(root)]
            one.loss = sum(losses) if len(losses) == len(roots) else None
        if isinstance(source, BackwardPass):
            one.loss, one.scale, source.loss = source.loss, source.scale, 0.0
        broken = not math.isfinite(one.loss or 0.0) and self._is_first_nan(pending)
        wanted = (observed or detail or not (watched or self._forward.in_rounds)) and writes
        inspected = sum(bool(other.inspection and other.reached) for other in pending.passes) if wanted else 0
        leaves = None
        if broken or (wanted and (observed or inspected < _INSPECTED_PASSES)):
            leaves = self._inspect(one, [recorder for recorder, _ in watched], roots, broken)
        pending.passes.append(one)
        return one, leaves

    def _is_first_nan(self, pending: Pending) -> bool:
        run = self.autologger.active_run()
        seen = any(one.inspection and one.inspection.birth for one in pending.passes)
        return not (seen or (run and run.latest and run.latest.broken))

    def _inspect(
        self, one: BackwardPass, recorders: list[Recorder], roots: Sequence[Tensor], broken: bool
    ) -> list[Tensor]:
        nodes, leaves = graph.walk(roots)
        if self._forward.gathers(leaves):  # the graph ends in passing copies of the parameters
            leaves, owners = [], recorders
        else:
            owners = [recorder for recorder in recorders if not recorder.ids.isdisjoint(map(id, leaves))]
        look = one.inspection = Inspection(nodes, leaves, self._forward)
        if self.autologger.options.log_activations:
            look.read_functions()
        new = look.untracked and not self._forward.registry.held_ids().isdisjoint(map(id, alive(look.untracked)))
        if broken or new or not owners or any(owner.coming().probe for owner in owners):
            look.probe(broken)
        return leaves

    def _after_backward(
        self,
        thread: Thread,
        watched: list[tuple[Recorder, list[Tensor]]],
        one: BackwardPass,
        roots: Sequence[Tensor],
        leaves: list[Tensor] | None,
    ) -> None:
        claimed = partial = False
        for recorder, held in watched:
            if reached := recorder.clearing.after_backward(held):
                one.reached.update(reached)
                claimed |= recorder is not thread.unstepped
                most = recorder.clearing.most_reached = max(recorder.clearing.most_reached, len(reached))
                partial |= 2 * len(reached) <= most
        if leaves is None and (partial or not one.reached):
            leaves = graph.walk(roots)[1]
            leaves = [] if self._forward.gathers(leaves) else leaves
        if leaves is not None:
            claimed = self._note_leaves(thread, one, leaves, partial) or claimed
        one.unclaimed = not claimed
        for recorder, _ in watched if not claimed else ():
            if recorder.in_pieces:  # its gradients arrive only with the last pass of a step
                one.reached |= recorder.ids
        if thread.pending.clips:
            thread.pending.take_clips(one.reached)
        if (unstepped := thread.unstepped) and not thread.in_closure and not unstepped.ids.isdisjoint(one.reached):
            unstepped.after_backward(one)
            if unstepped.certain:
                thread.pending.passes.clear()
                self._forward.thread.updates += 1
                self._forward.stepped()

    def _note_leaves(self, thread: Thread, one: BackwardPass, leaves: list[Tensor], partial: bool) -> bool:
        """Returns whether an optimizer that has stepped holds one of them."""
        registry, present = self._forward.registry, [leaf for leaf in leaves if tensors.readable(leaf.grad)]
        known = bool(one.reached)
        claimed = not registry.trained_ids().isdisjoint(map(id, leaves))
        one.reached.update(map(id, leaves))
        held = registry.held_ids()
        plain = [leaf for leaf in present if not isinstance(leaf, nn.Parameter) and id(leaf) not in held]
        if partial or not known:
            one.cached = {memory(leaf.grad) for leaf in plain if leaf.grad.layout is torch.strided}
        if present and one.inspection and one.inspection.probed:
            one.norms = (list(map(id, present)), OnDevice(tensors.norms([leaf.grad for leaf in present])))
        parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        next_round = self._forward.in_rounds and len(thread.pending.passes) == 1
        promising = one.inspection or (parameters and not thread.has_copies and not next_round)
        if leaves and promising and not (known or claimed) and self._job.writes():
            earlier = thread.unstepped
            # What an earlier pass reached may have been no more than inputs, or the model may be gone.
            if not earlier or earlier.certain or not any(isinstance(p, nn.Parameter) for p in earlier.held()):
                self._drop_unstepped(thread)
                thread.unstepped = Unstepped(self.autologger, self._forward, self._job, (parameters or leaves)[::-1])
                thread.unstepped.clearing.after_backward(thread.unstepped.held())
        return claimed

    # Updates.

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        thread = self.thread
        thread.depth += 1
        if thread.depth > 1 or self.autologger.claimed():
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
                guarded(self.before_update)(optimizer)
            return result

        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched_closure}

    def _after_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        thread = self.thread
        thread.depth = max(0, thread.depth - 1)
        if not thread.depth and not self.autologger.claimed():
            self.after_update(optimizer)

    def before_update(self, optimizer: Optimizer, skipped: bool = False) -> None:
        thread, recorder = self.thread, self._recorder(optimizer)
        thread.steps += 1
        if tensors.capturing():
            if recorder.stream:
                recorder.stream.unseen(_REPLAYED, Event.UNSEEN_STEPS)
            return
        self._forward.thread.updates += 1
        if thread.unstepped:
            self._drop_unstepped(thread)
        pending, ids = thread.pending, set(map(id, recorder.held()))
        if not (passes := pending.take(ids)):
            passes = [one for one in pending.passes if one.unclaimed]
            thread.has_copies |= bool(passes)
        same = recorder.backwards >= 0 and recorder.thread == threading.get_ident()
        count = thread.backwards - (recorder.backwards if same else thread.backwards_at_step)
        recorder.thread, recorder.backwards = threading.get_ident(), thread.backwards
        recorder.before_update(passes, pending.take_clips(ids) if pending.clips else [], count, skipped)

    def after_update(self, optimizer: Optimizer) -> None:
        thread, recorder = self.thread, self._recorder(optimizer)
        if thread.backwards != recorder.backwards:  # LBFGS has tried other points
            thread.pending.take(recorder.ids)
        recorder.backwards = thread.backwards_at_step = thread.backwards
        thread.pending.drop_spent(self._forward.registry.held_ids)
        self._forward.stepped()
        recorder.after_update()
