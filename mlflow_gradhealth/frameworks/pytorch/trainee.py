"""One model under one optimizer: measures its steps."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import TrainingStopped, warn_once
from ...recording.readings import Plan
from ...recording.restores import Sample
from ...recording.stream import Stream
from ...recording.track import Track
from . import checksums, discovery, shards, tensors
from .detail import Detail
from .forward import Owner
from .layout import Layout, Model
from .measurement import Extras, Measurement
from .passes import Passes
from .peers import Peers

if TYPE_CHECKING:
    from .loop import Loop

_MAX_LAG = 4  # steps whose numbers may still be on their way from an accelerator
_MAX_SHARDED_LAG = 2000  # or from other ranks
_MAX_CARRY_CHECKS = 16


class Trainee:
    def __init__(self, loop: "Loop", optimizer: Optimizer | None, bare: Sequence[Tensor] = ()) -> None:
        """Without an optimizer, `bare` are the parameters that a backward pass reached."""
        self._loop, self._bare = loop, list(bare)
        self._optimizer = weakref.ref(optimizer) if optimizer is not None else lambda: None
        self._kind = type(optimizer).__name__ if optimizer is not None else ""
        self._model = Model()
        self._track: Track | None = None
        self._names: list[tuple[str, str]] = []
        self._carried: dict[int, float] = {}
        self._carry_checks = 0
        self._described: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._open: tuple[Stream, Measurement] | None = None
        self._lagging: deque[tuple[Stream, Measurement]] = deque()
        self._handing_over = threading.RLock()  # another thread may end the run
        self._in_pieces = False
        self.ids: list[int] = []
        self.peers: Peers | None = None
        self.thread = threading.get_ident()  # that stepped last
        self._coming = Plan(0, True, True)
        # For the forward hook.
        self.detail = self.stale = True
        self.input_totals: list[tensors.Number] = []
        self.output_totals: list[tensors.Number] = []

    def held(self) -> list[Tensor]:
        optimizer = self._optimizer()
        return self._bare if optimizer is None else discovery.held_by(optimizer)

    def plan(self) -> Plan:
        if self.peers and self.peers.sharded:
            return self.peers.plan()
        return self._track.plan() if self._track else Plan(0, True, True)

    def refresh(self) -> None:
        self._coming = self.plan()
        self.detail, self.stale = self._coming.detail, False

    def coming(self) -> Plan:
        """`plan()`, as the forward pass found it. Asking again would be a good part of a fast step."""
        if self.stale:
            self.refresh()
        return self._coming

    def check_cleared(self) -> None:
        """Before a backward pass: is the last step's gradient still there?"""
        if self._carry_checks >= _MAX_CARRY_CHECKS or not (plan := self.coming()).probe or not plan.step:
            return
        self._carry_checks += 1
        for parameter in self.held():
            if self._carried.get(id(parameter)) != 0:
                grad = shards.gradient(parameter)
                self._carried[id(parameter)] = float(tensors.norms([grad])[0]) if tensors.readable(grad) else 0.0

    def before_update(self, passes: Passes, skipped: bool = False) -> None:
        track, peers = self.track(passes), self.peers
        agreed = peers.advance() if peers else None
        if (stream := track.stream()) is None:
            return
        measurement, first = self.measure(passes, skipped), stream not in self._described
        if peers and agreed and peers.sharded:
            stream.adaptive, measurement.expected = False, peers.expect()
            plan = Plan(stream.begin().step, agreed.detail or first, agreed.probe)
        else:
            # The weights are still whole, so this is the moment to look closely at a first NaN.
            plan = stream.begin(measurement.known_broken and not stream.broken and not measurement.skipped())
        self.complete(measurement, plan, passes, first)
        if first:
            self._described.add(stream)
        self._open = (stream, measurement)
        if stream.recording.rescue_due(lambda: measurement.broken() and not measurement.skipped()):
            self._rescue(stream)

    def _rescue(self, stream: Stream) -> None:
        if self._in_pieces:
            warn_once("save_on_failure saves nothing for a sharded model: no rank has all of its weights.")
            return
        layout = self._layout()
        weights = {member.name: member.tensor.detach() for member in layout.members}
        if len(layout.roots) == 1:
            weights = discovery.unwrapped(layout.roots[0]).state_dict() | weights
        intact = all(bool(tensor.isfinite().all()) for value in weights.values() for tensor in tensors.floating(value))
        self._loop.session.checkpoints.rescue(stream, "pt", partial(torch.save, weights), intact)

    def after_update(self) -> None:
        if self._open is None:
            return
        (stream, measurement), self._open = self._open, None
        if measurement.detail:
            measurement.detail.after_update()
        self._lagging.append((stream, measurement))
        if measurement.expected:
            self.hand_over(_MAX_SHARDED_LAG)
        else:
            self.hand_over(0 if measurement.plan.detail else _MAX_LAG)
        if self.peers is None or not stream.recording.options.stop_on:
            stream.recording.between_steps()
            return
        try:
            stream.recording.between_steps(partial(self._agree, self.peers))
        except TrainingStopped:
            self.peers.stopping.flushed()
            raise

    def _agree(self, peers: Peers, reason: str | None) -> str | None:
        if reason := peers.stopping.lead(peers.step, reason):
            self.hand_over()
        return reason

    def hand_over(self, lag: int = 0) -> None:
        """Record the steps whose numbers have come, and wait for all but the last `lag`."""
        with self._handing_over:
            while self._lagging and (len(self._lagging) > lag or self._lagging[0][1].ready()):
                stream, measurement = self._lagging.popleft()
                measurement.record(stream)

    def track(self, passes: Passes) -> Track:
        held = self.held()
        if list(map(id, held)) != self.ids or self._track is None:
            self._discover(held, passes)
            self._name(self._layout())
            self._in_pieces = any(shards.is_distributed(p) or shards.is_flattened(p) for p in held)
            if self._optimizer() is not None:
                self.peers = self._loop.peers(held, self._count() or 0)
        if self._track is None:
            model, me = (self._model.name, self._model.identity), weakref.proxy(self)
            self._track = Track(
                self._loop.session,
                "pytorch",
                model,
                self._kind,
                samples=lambda: me._samples(),
                count=lambda: me._count(),
                checksums=partial(_checksums, self._optimizer),
                resumed=lambda: me._optimizer() in me._loop.reloaded,
            )
        return self._track

    def measure(self, passes: Passes, skipped: bool = False) -> Measurement:
        extras: Extras = {"inputs": self.input_totals, "outputs": self.output_totals}
        self.input_totals, self.output_totals, self.stale = [], [], True
        if (optimizer := self._optimizer()) is not None:
            found = vars(optimizer)  # a loss scaler leaves unscaling and skipping to a fused optimizer
            lr = optimizer.param_groups[0].get("lr")
            for name, value in (("lr", lr), ("scale", found.get("grad_scale")), ("overflow", found.get("found_inf"))):
                if value is not None:
                    extras[name] = [tensors.number(value) if isinstance(value, Tensor) else float(value)]
        held = self.held()
        grads = list(map(shards.gradient, held)) if self._in_pieces else [parameter.grad for parameter in held]
        return Measurement(grads, self.ids, passes, extras, skipped)

    def complete(self, measurement: Measurement, plan: Plan, passes: Passes, first: bool, layers: bool = True) -> None:
        """Add what the step's plan asks for."""
        carried, self._carried, self._carry_checks = self._carried, {}, 0
        if plan.detail:
            self._discover(self.held(), passes)
            layout, optimizer = self._layout(), self._optimizer()
            self._name(layout)
            groups = {id(p): group for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}
            scale = getattr(optimizer, "grad_scale", None)
            detail = measurement.detail = Detail(layout, self._loop.session.options, groups)
            scale = 1.0 if scale is None else float(scale)
            placement = self.peers.placement if self.peers else shards.Placement(0)
            detail.read_parameters(passes, carried, scale, first, optimizer is None, placement)
            if layers:
                detail.read_layers(self._loop.forward, passes, id(self))
                if detail.order or first:
                    self._adopt(layout, detail)
        measurement.plan, measurement.names = plan, self._names

    def _discover(self, held: list[Tensor], passes: Passes) -> None:
        self.ids = list(map(id, held))
        leaves = [leaf for look in passes.inspections for leaf in look.leaves if isinstance(leaf, nn.Parameter)]
        elsewhere = self._loop.trained_ids(self)
        strays = [leaf for leaf in leaves if id(leaf) not in elsewhere]
        if self._track is not None:
            self._layout()  # learns of parameters that the model has gained
        if not self._model.knows([*held, *strays]):
            groups: list[dict[str, Any]] = getattr(self._optimizer(), "param_groups", [])
            given = {id(p): n for g in groups for p, n in zip(g["params"], g.get("param_names", ()), strict=False)}
            self._model.find(held, strays, self._loop.forward.registry, self._loop.watched(), given)
        # A plain tensor that asks for a gradient is a forgotten parameter if a module keeps it, and else an input.
        plain = {id(t): t for look in passes.inspections for t in look.leaves if not self._model.knows([t])}
        if plain := {key: tensor for key, tensor in plain.items() if key not in elsewhere}:
            for key, name in discovery.attribute_names(plain, self._layout().modules).items():
                self._model.keep(plain[key], name)

    def _layout(self) -> Layout:
        held = self.held()
        ids = set(map(id, held))
        layout = self._model.layout(ids, self._loop.trained_ids(self))
        listed = {id(member.tensor) for member in layout.members}
        lost = [(index, tensor) for index, tensor in enumerate(held) if id(tensor) not in listed]
        if not lost or not self._model.knows(held):
            return layout
        for index, tensor in lost:
            self._model.keep(tensor, f"replaced{index}")
        return self._layout()

    def _name(self, layout: Layout) -> None:
        by_id = {id(member.tensor): (member.name, member.layer) for member in layout.members}
        names = [by_id[key] for key in self.ids]
        if names != self._names:
            self._names = names

    def _adopt(self, layout: Layout, detail: Detail) -> None:
        """Tell the forward hook which modules are ours, and where the model begins and ends."""
        forward = self._loop.forward
        me: weakref.ref[Owner] = weakref.ref(self)
        called = [forward.seen(root) for root in layout.roots[:1] if forward.seen(root).calls]
        for _, module in layout.modules:
            seen = forward.seen(module)
            if me not in seen.owners:
                seen.owners = [*seen.owners, me]
        # With several roots, or a root that is never called, the outermost layers stand in.
        edges = called if called and (len(layout.roots) == 1 or not detail.order) else detail.order
        if edges:
            edges[0].takes_input = edges[-1].gives_output = True

    def _samples(self) -> dict[str, Sample]:
        return tensors.samples({member.name: member.tensor for member in self._layout().members})

    def _count(self) -> int | None:
        states = getattr(self._optimizer(), "state", {}).values()
        return max(
            (int(state["step"]) for state in states if isinstance(state, dict) and "step" in state), default=None
        )


def _checksums(optimizer: Callable[[], Optimizer | None]) -> list[int]:
    held = discovery.held_by(alive) if (alive := optimizer()) is not None else []
    return checksums.of(parameter for parameter in held if parameter.requires_grad)
