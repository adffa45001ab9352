"""One global forward hook. It notes the order of layers on every step and digests their outputs on detail steps."""

import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...hooks import register
from ...recording.digest import Digest
from ...recording.session import Session
from ...records import State
from . import internals, kinds, shards, tensors
from .registry import Registry

_STRANGER_CALLS = 12  # digests spent on a module before it is known to be trained
_PASSING = 4  # modules of a class that lived for one call, before others like them are taken to do the same
_TRAIL = 8192
_SHARDING = ("FSDPModule", "FullyShardedDataParallel")
_NO_OUTPUT = object()


class Owner(Protocol):
    """What the hook needs of the trainee that a module belongs to."""

    detail: bool
    stale: bool
    input_totals: list[tensors.Number]
    output_totals: list[tensors.Number]

    def refresh(self) -> None: ...


@dataclass(slots=True, eq=False)
class Call:
    """One observed call of a module, or of an activation function."""

    order: float
    mode: tuple[bool, bool]  # module.training, gradients enabled
    backwards: int  # backward passes before it
    updates: int = 0  # optimizer steps before it
    output: Digest | None = None
    input: Digest | None = None
    unit_axis: int = -1
    grad: tensors.Number | State = State.NONE
    readers: set[int] = field(default_factory=set)

    @property
    def reached(self) -> bool:
        return not isinstance(self.grad, State)

    def await_gradient(self, node: Any, index: int) -> None:
        def arrived(grads: tuple[Tensor | None, ...]) -> None:
            if grads[index] is not None:
                self.grad = tensors.norms([grads[index]])[0] if tensors.readable(grads[index]) else State.UNAVAILABLE

        register(node.register_prehook, arrived)


class Seen:
    """Our notes on a module, kept apart from it so that copies and pickles stay clean."""

    __slots__ = ("budget", "calls", "gives_output", "is_layer", "module", "owners", "takes_input")

    def __init__(self, module: nn.Module, forget: Callable[[Any], object]) -> None:
        self.module = weakref.ref(module, forget)
        children = set(module._modules.keys()) - {"parametrizations"}
        self.is_layer = (not children or isinstance(module, nn.MultiheadAttention)) and not isinstance(
            module, nn.modules.loss._Loss
        )
        self.owners: list[weakref.ref[Owner]] = []
        self.calls: list[Call] = []
        self.takes_input = self.gives_output = False
        self.budget = _STRANGER_CALLS

    def take(self, reader: int) -> Call | None:
        """The call that best stands for this step: the one that the gradient reached, else one in training mode."""
        fresh = [call for call in self.calls if reader not in call.readers]
        for call in fresh:
            call.readers.add(reader)
        best = max(fresh, key=lambda call: (call.reached, call.mode, call.backwards), default=None)
        if best:  # a checkpointed layer gets its gradient on the second call, and its place on the first
            best.order = min(call.order for call in fresh if call is best or call.mode == (True, False))
        return best


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.trail: deque[tuple[int, Seen]] = deque(maxlen=_TRAIL)  # the next autograd node's number, after a layer
        self.layout = (0, -1)  # dimensions and unit axis of the last output
        self.digested: tuple[weakref.ref[Tensor], tuple[int, int], Digest] | None = None  # the last output
        self.backwards = self.updates = 0
        self.fresh = False  # something was digested since the last backward pass


class ForwardWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: dict[int, Seen] = {}
        self._passing: Counter[str] = Counter()
        self._order = itertools.count()
        self._suspended = 0
        self.compiled = False  # some code has run where the hook cannot see
        self.listeners: list[Callable[[nn.Module], bool]] = []  # hear of each call, while they return True
        self._sharding: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.thread = _PerThread()
        self.registry = Registry(session.hooks)
        self.key = register(nn.modules.module.register_module_forward_hook, self._hook, with_kwargs=True).id
        self._registered = internals.forward_hooks[self.key]
        session.hooks.on_remove(self._unhook)

    def seen(self, module: nn.Module) -> Seen:
        key, notes = id(module), self._seen
        if key not in notes:
            self.registry.called(module)
            notes[key] = Seen(
                module, partial(self._forget, key, None if len(module._parameters) else type(module).__name__)
            )
            if any(kind.__name__ in _SHARDING for kind in type(module).__mro__):
                self._sharding.add(module)
        return notes[key]

    def _forget(self, key: int, kind: str | None, _: object) -> None:
        seen = self._seen.pop(key, None)
        if kind and seen and not seen.owners and seen.budget == _STRANGER_CALLS - 1:
            self._passing[kind] += 1

    def gathers(self, leaves: Sequence[Tensor]) -> bool:
        """Whether these include the whole weights that FSDP puts together for one pass."""
        if any(map(shards.is_flattened, leaves)):
            return True
        within = {id(part) for root in list(self._sharding) for part in root.modules()}
        if not within:
            return False
        plain = {id(p) for module in self.modules() if id(module) not in within for p in module._parameters.values()}
        return any(isinstance(leaf, nn.Parameter) and id(leaf) not in plain for leaf in leaves)

    def modules(self) -> list[nn.Module]:
        return [module for seen in list(self._seen.values()) if (module := seen.module()) is not None]

    def suspend(self) -> Callable[[], None]:
        """Take the hook away, until the result is called."""
        self._suspended += 1
        self._unhook()
        return self._resume

    @contextmanager
    def suspended(self) -> Iterator[None]:
        resume = self.suspend()
        try:
            yield
        finally:
            resume()

    def _unhook(self) -> None:
        internals.forward_hooks.pop(self.key, None)
        internals.forward_hooks_with_kwargs.pop(self.key, None)

    def _resume(self) -> None:
        self._suspended -= 1
        if not self._suspended and self._session.hooks.active:
            internals.forward_hooks_with_kwargs[self.key] = True
            internals.forward_hooks[self.key] = self._registered

    def _hook(self, module: nn.Module, args: tuple, kwargs: Any, output: Any = _NO_OUTPUT) -> None:
        # It is called with one argument less if another thread has just suspended it.
        if torch.compiler.is_compiling() or output is _NO_OUTPUT:
            return
        seen = self._seen.get(id(module)) or self.seen(module)
        if self.listeners:
            self.listeners = [listener for listener in self.listeners if listener(module)]
        mode = (module.training, torch.is_grad_enabled())
        if mode == (False, False):
            return
        if seen.is_layer:
            self.thread.trail.append((internals.next_node_number(), seen))
        detail = not seen.owners and seen.budget > 0
        for reference in seen.owners:
            if (owner := reference()) is None:
                seen.owners, seen.budget = [r for r in seen.owners if r()], _STRANGER_CALLS
                continue
            if owner.stale or seen.takes_input:
                owner.refresh()
            detail |= owner.detail
            if seen.takes_input and mode[1]:
                _add_totals(owner.input_totals, args[0] if len(args) == 1 and not kwargs else (*args, *kwargs.values()))
            if seen.gives_output and mode[1]:
                _add_totals(owner.output_totals, output)
        if detail and not torch.jit.is_tracing():
            self._capture(seen, module, mode, (*args, *kwargs.values()), output)

    def _capture(self, seen: Seen, module: nn.Module, mode: tuple[bool, bool], inputs: tuple, output: Any) -> None:
        thread = self.thread
        # `nn.ReLU()(x)` makes a new stranger at every step, and so does `DataParallel`.
        if (
            not (seen.owners or thread.fresh or len(module._parameters))
            and self._passing[type(module).__name__] > _PASSING
        ):
            return
        # One that another optimizer has since stepped on belongs to that one's step, as when a GAN's generator trains.
        calls = [c for c in seen.calls if not c.readers and not (c.reached and c.updates != thread.updates)]
        if any(call.reached for call in calls):
            return
        # Checkpointing runs the layer again. Unless the first call was without gradients, they go to that one.
        again = internals.backward_task() >= 0
        if (again and any(call.mode == mode for call in calls)) or internals.transforms_are_active():
            return
        # Two calls, in case the first is a validation pass that left gradients on. A backward pass resets the count.
        calls = [call for call in calls if call.mode != mode or call.backwards == thread.backwards]
        if sum(call.mode == mode for call in calls) >= 2:
            return
        call = Call(next(self._order), mode, thread.backwards, thread.updates)
        seen.calls, thread.fresh = [*calls, call], not again
        seen.budget -= 1
        if not self._session.options.log_activations:
            return
        first = next((value for value in inputs if isinstance(value, (Tensor, tuple, list, dict))), None)
        given = next(tensors.floating(first), None)
        if given is not None and given.grad_fn is None and (seen.takes_input or not seen.owners):
            call.input = self._digest(given, 1 if given.ndim > 3 else -1)
        result = next((t for t in tensors.floating(output) if t.ndim), None) if seen.is_layer else None
        if result is None:
            return
        axis = kinds.output_unit_axis(module)
        if axis is None or axis >= result.ndim:
            axis = thread.layout[1] if thread.layout[0] == result.ndim else 1 if result.ndim > 3 else -1
        thread.layout = (result.ndim, axis)
        call.output, call.unit_axis = self._digest(result, axis), axis
        # An in-place operation on a view replaces the view's node, but keeps that of its base.
        base = result._base
        source = base if base is not None and base.grad_fn is not None and base.numel() == result.numel() else result
        if source.grad_fn is not None:
            call.await_gradient(source.grad_fn, source.output_nr)

    def _digest(self, tensor: Tensor, axis: int) -> Digest | None:
        # An identity, or a dropout of 0, hands on the tensor that was read last. The sum shows a write to its `.data`.
        if (last := self.thread.digested) and id(last[0]()) == id(tensor):
            _, state, found = last
            if state == (axis, tensor._version) and found.total == float(tensors.total(tensor)):
                return found
        digest = tensors.activation_digest(tensor, axis)
        self.thread.digested = None
        if digest and tensor.grad_fn:
            self.thread.digested = (weakref.ref(tensor), (axis, tensor._version), digest)
        return digest


def _add_totals(totals: list[tensors.Number], value: Any) -> None:
    if len(totals) < 256 and not internals.is_tracing():
        totals += tensors.totals(value)
