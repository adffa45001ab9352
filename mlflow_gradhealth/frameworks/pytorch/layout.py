"""The names of what one optimizer trains. Modules are held weakly, so no model is kept alive."""

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from ..instances import name_among
from . import discovery
from .registry import Reference, Registry


@dataclass(slots=True)
class Member:
    """A parameter in its place."""

    name: str
    layer: str
    tensor: Tensor
    module: nn.Module | None
    registered: bool
    holder: str = "none"


@dataclass
class Layout:
    """The model as it is now. Holds it strongly: use it within a step and let it go."""

    members: list[Member] = field(default_factory=list)
    modules: list[tuple[str, nn.Module]] = field(default_factory=list)
    roots: list[nn.Module] = field(default_factory=list)


class Model:
    def __init__(self) -> None:
        self.name, self.identity = "parameters", id(self)
        self.in_script: str | None = None  # its name there, if another model of its class has an optimizer too
        self._roots: list[tuple[str, weakref.ref[nn.Module], bool]] = []  # prefix, module, registered
        self._loose: dict[int, tuple[str, Reference]] = {}
        self._others: list[weakref.ref[Optimizer]] = []
        self._searched: set[int] = set()

    def knows(self, parameters: Sequence[Tensor]) -> bool:
        return self._searched.issuperset(map(id, parameters))

    def find(
        self, held: Sequence[Tensor], strays: Sequence[Tensor], registry: Registry, given_names: dict[int, str]
    ) -> None:
        """`strays` get a gradient without being in `held`."""
        ids, modules = dict.fromkeys(map(id, held)), registry.modules()
        self._others = [weakref.ref(optimizer) for optimizer in registry.optimizers()]
        roots = [module for _, ref, registered in self._roots if registered and (module := ref()) is not None]
        roots += [m for m in registry.watched() if m not in roots and any(id(p) in ids for p in m.parameters())]
        listed = _listed(roots)
        roots += discovery.roots_of(dict.fromkeys(i for i in ids if i not in listed), modules)
        listed = _listed(roots)
        extra = discovery.roots_of(dict.fromkeys(id(p) for p in strays if id(p) not in listed), modules)
        listed |= _listed(extra)
        loose = {id(p): p for p in (*held, *strays) if id(p) not in listed}
        holders = [pair for root in roots for pair in discovery.named_modules(root)]
        names = given_names | discovery.script_names({*map(id, roots + extra), *loose}, holders)

        self._roots = [entry for entry in self._roots if entry[1]() is not None]
        taken = Counter([prefix for prefix, _, _ in self._roots] + [name for name, _ in self._loose.values()])
        taken.update(name for name, _ in (holders if len(roots) == 1 else ()))
        known = {id(ref()) for _, ref, _ in self._roots}
        for index, module in enumerate(roots + extra):
            if id(module) not in known:
                kind = type(discovery.unwrapped(module)).__name__
                prefix = "" if roots == [module] else _unique(names.get(id(module), kind), taken)
                self._roots.append((prefix, weakref.ref(module), index < len(roots)))
        for key, tensor in loose.items():
            if key not in self._loose:
                self._loose[key] = (_unique(names.get(key, f"parameter{len(self._loose)}"), taken), weakref.ref(tensor))
        self._searched = listed | loose.keys()
        if roots:
            cores = [discovery.unwrapped(root) for root in roots]
            self.name = "+".join(dict.fromkeys(type(core).__name__ for core in cores[:3]))
            self.identity = id(cores[0])
            others = {id(p) for ref in self._others for p in discovery.held_by(ref())} - listed
            alike = (m for m in discovery.roots_of(others, modules) if type(discovery.unwrapped(m)) is type(cores[0]))
            self.in_script = name_among(roots[0], alike)

    def layout(self, held: Collection[int], elsewhere: Collection[int]) -> Layout:
        """`elsewhere` holds the ids of parameters that another optimizer is known to train: they are left out."""
        layout, found = Layout(), set()
        for prefix, reference, registered in self._roots:
            if (root := reference()) is None:
                continue
            layout.roots.append(root)
            skipped: str | None = None  # a module's parts come right after it
            for name, module in discovery.named_modules(root, prefix):
                if skipped is not None and f"{name}.".startswith(skipped):
                    continue
                if elsewhere and _trained_elsewhere(module, held, elsewhere):
                    skipped = f"{name}." if name else ""
                    continue
                layer = name.partition(".parametrizations")[0]
                if layer == name:
                    layout.modules.append((name or type(module).__name__, module))
                for attribute, tensor in module._parameters.items():
                    if tensor is not None and id(tensor) not in found:
                        found.add(id(tensor))
                        full = f"{name}.{attribute}" if name else attribute
                        home = layer or (full if module._modules else type(module).__name__)
                        layout.members.append(Member(full, home, tensor, module, registered))
        bare = not layout.members
        loose = [(name, reference()) for key, (name, reference) in self._loose.items() if key not in found]
        layout.members += [Member(name, name, tensor, None, bare) for name, tensor in loose if tensor is not None]
        layout.members = [m for m in layout.members if id(m.tensor) in held or id(m.tensor) not in elsewhere]
        others = {id(p) for ref in self._others if (optimizer := ref()) for p in discovery.held_by(optimizer)}
        for member in layout.members:
            key = id(member.tensor)
            member.holder = "this" if key in held else "other" if key in others else "none"
            self._searched.add(key)
        return layout

    def keep(self, tensor: Tensor, name: str) -> None:
        """Follow a tensor that the model does not list."""
        self._searched.add(id(tensor))
        self._loose[id(tensor)] = (name, weakref.ref(tensor))


def _listed(roots: Sequence[nn.Module]) -> set[int]:
    return {id(parameter) for root in roots for parameter in root.parameters()}


def _trained_elsewhere(module: nn.Module, held: Collection[int], elsewhere: Collection[int]) -> bool:
    ids = [id(parameter) for parameter in module.parameters()]
    return bool(ids) and all(key in elsewhere and key not in held for key in ids)


def _unique(name: str, taken: Counter[str]) -> str:
    result = name
    while taken[result]:
        taken[name] += 1
        result = f"{name}_{taken[name]}"
    taken[result] += 1
    return result
