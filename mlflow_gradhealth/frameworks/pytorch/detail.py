"""The readings of a detail step: digests of parameters and activations, the layout, and events."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...config import Options
from ...recording.digest import Digest, sample_limit
from ...recording.readings import ActivationReading, LayerInfo, ParameterReading, WeightInfo
from ...recording.stream import Stream
from ...records import INPUT, Role, State
from . import kinds, shards, tensors
from .forward import Call, ForwardWatch, Seen
from .layout import Layout, Member
from .passes import Passes

_SMALLEST_SAMPLE = 256


class Detail:
    """Create it just before the update, and call `after_update` just after."""

    def __init__(self, layout: Layout, options: Options, groups: Mapping[int, Mapping[str, Any]]) -> None:
        self._layout: Layout | None = layout
        self._options, self._groups = options, groups
        self._limit = sample_limit(len(layout.members))
        self._read: list[tuple[Tensor, int]] = []  # each with the size of its sample
        self._names: dict[Seen, str] = {}
        self._layers: list[LayerInfo] = []
        self._weights = [self._weight_info(member) for member in layout.members]
        self._events: list[dict[str, Any]] = []
        self.parameters: list[ParameterReading] = []
        self.split: dict[int, shards.Holders] = {}  # positions in `parameters` that hold only this rank's piece
        self.activations: list[ActivationReading] = []
        self.order: list[Seen] = []  # the layers that ran
        self.unseen: list[str] = []

    def read_parameters(
        self,
        passes: Passes,
        carried: Mapping[int, float],
        scale: float,
        include_frozen: bool,
        bare: bool,
        placement: shards.Placement,
    ) -> None:
        """`scale` is a loss scaler's factor that the optimizer's gradients still carry."""
        assert self._layout
        for member in self._layout.members:
            tensor, key = member.tensor, id(member.tensor)
            if not self._options.wants(member.layer) or not (tensor.requires_grad or include_frozen):
                continue
            axis = kinds.weight_unit_axis(member.module, tensor)
            grad: Digest | State = State.NONE if tensor.requires_grad else State.FROZEN
            piece, limit = shards.weight(tensor), self._limit
            if shards.is_distributed(tensor):
                self.split[len(self.parameters)] = placement.holders(tensor, axis)
                limit = max(_SMALLEST_SAMPLE, limit * piece.numel() // max(tensor.numel(), 1))
            if tensor.is_leaf and (given := shards.gradient(tensor)) is not None:
                grad = tensors.digest(given, axis, limit)
            if isinstance(grad, Digest):
                grad = grad.divided(scale if member.holder == "this" and not bare else float(passes.scale))
            left = passes.backward_norms.get(key)
            reading = ParameterReading(member.name, member.layer, tensors.digest(piece, axis, limit), grad)
            reading.lr = optional_float(self._groups.get(key, {}).get("lr"))
            reading.backward_grad_norm = None if left is None else float(left) / float(passes.scale)
            reading.carried_grad_norm = carried.get(key)
            self.parameters.append(reading)
            self._read.append((tensor, limit))

    def read_layers(self, forward: ForwardWatch, passes: Passes, reader: int) -> None:
        assert self._layout
        owning = {member.layer for member in self._layout.members}
        roots = set(map(id, self._layout.roots))
        ran: list[tuple[Call, str, nn.Module]] = []
        idle: list[tuple[str, nn.Module]] = []
        inputs: list[tuple[bool, float, Digest]] = []
        for name, module in self._layout.modules:
            seen = forward.seen(module)
            call = seen.take(reader)
            if call and call.input:
                inputs.append((id(module) not in roots, call.order, call.input))
            if seen.is_layer or name in owning:
                self._names[seen] = name
                ran.append((call, name, module)) if call else idle.append((name, module))
        ran.sort(key=lambda entry: entry[0].order)
        # A layer's input is the model's only if no layer came before.
        inputs = [entry for entry in inputs if not entry[0] or not ran or entry[1] <= ran[0][0].order]
        if inputs:
            self._layers.append(LayerInfo(INPUT, "input", Role.INPUT, ran=True))
            self.activations.append(ActivationReading(INPUT, min(inputs, key=lambda entry: entry[:2])[2]))
        functions = {(f.after, f.operation): f for look in passes.inspections[::-1] for f in look.functions}
        for call, name, module in ran:
            seen = forward.seen(module)
            self.order.append(seen)
            self._add(_layer_info(name, module, True), call, passes)
            for operation, curve in kinds.CURVE_OF_OPERATION.items():
                if function := functions.get((seen, operation)):
                    info = LayerInfo(f"{name}:{operation}", operation, Role.ACTIVATION, curve, True)
                    self._add(info, function.call, passes)
        blind = any(look.compiled for look in passes.inspections) or (forward.compiled and not ran)
        if blind and idle and self._options.log_activations:
            self.unseen.append("activations inside compiled code")
        self._layers += [_layer_info(name, module, None if blind or not ran else False) for name, module in idle]
        self._read_events(passes)

    def _add(self, info: LayerInfo, call: Call, passes: Passes) -> None:
        self._layers.append(info)
        if call.output:
            grad = call.grad if isinstance(call.grad, State) else float(call.grad) / float(passes.scale)
            self.activations.append(ActivationReading(info.layer, call.output, info.curve, grad))

    def _read_events(self, passes: Passes) -> None:
        for placed in (event for look in passes.inspections for event in look.events):
            near = [seen for seen in (placed.after, placed.before) if seen is not None]
            if near and not any(seen in self._names for seen in near):
                continue  # in another model
            sighting = placed.sighting
            event = {name: getattr(sighting, name) for name in ("kind", "operation", "value", "text")}
            event["layer"], event["next_layer"] = (s and self._names.get(s) for s in (placed.after, placed.before))
            if event not in self._events:
                self._events.append(event)

    def after_update(self) -> None:
        for (tensor, limit), reading in zip(self._read, self.parameters, strict=True):
            if isinstance(reading.weight, Digest) and reading.grad is not State.FROZEN:
                reading.after = tensors.sample(shards.weight(tensor), limit)
        self._layout, self._read = None, []

    def moved(self) -> bool:
        return any(
            reading.after is not None
            and isinstance(reading.weight, Digest)
            and (reading.after != reading.weight.sample).any()
            for reading in self.parameters
        )

    def tell(self, stream: Stream, step: int) -> None:
        stream.describe(step, self._layers, self._weights)
        for event in self._events:
            stream.note(step, **event)
        for what in self.unseen:
            stream.unseen(what)

    def _weight_info(self, member: Member) -> WeightInfo:
        tensor = member.tensor
        lazy = isinstance(tensor, nn.parameter.UninitializedParameter)
        return WeightInfo(
            member.name,
            member.layer,
            () if lazy else tuple(tensor.shape),
            str(tensor.dtype).removeprefix("torch."),
            None if lazy else kinds.fan_in(member.module, tensor),
            tensor.requires_grad,
            member.holder,
            member.registered,
            optional_float(self._groups.get(id(tensor), {}).get("weight_decay")),
        )


def optional_float(value: Any) -> float | None:
    return None if value is None else float(value)


def _layer_info(name: str, module: nn.Module, ran: bool | None) -> LayerInfo:
    return LayerInfo(name, type(module).__name__, kinds.role(module), kinds.curve(module), ran)
