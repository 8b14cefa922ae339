"""What a module keeps between calls: find it, reset it, and pass it as inputs and outputs."""

import contextlib
import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from audionnx.core.signature import Arrays
from audionnx.tools.export.patches import Patches
from audionnx.tools.export.subject import Subject, plain_name
from audionnx.tools.export.watch import Site, Watch, mark

Place = tuple[str, str]  # the path of a dict of attributes, and a key in it
_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}


@dataclass(frozen=True)
class State:
    """One attribute. It is a nest of tensors, which are `starts` before the first call."""

    place: Place
    nest: Any
    starts: dict[str, np.ndarray]
    growing: dict[str, list[int]]  # the axes whose size changes from call to call


class Runner(torch.nn.Module):
    """Calls the module eagerly with `play`. To an exporter, it is a module with no hidden state."""

    def __init__(self, subject: Subject, state: Sequence[State] = ()) -> None:
        super().__init__()
        self.subject, self.state, self.module = subject, state, subject.module
        self.outputs: list[str] = []
        self.watch: Watch | None = None
        self.patches: Patches | None = None
        self.conditions: list[tuple[Site, int]] = []  # these visits to branches are outputs too
        self.has_scripts = any(isinstance(m, torch.jit.ScriptModule) for m in self.modules())
        self.eval()
        for parameter in self.parameters():
            parameter.requires_grad = False
        self._is_fast = torch.backends.mha.get_fastpath_enabled()
        self._stores: dict[str, dict[str, Any]] = {}
        self._collect(self.module, "", set())
        self._start = _copied(self._held())

    def _collect(self, owner: Any, path: str, seen: set[int]) -> None:
        is_code = inspect.isclass(owner) or inspect.ismodule(owner) or inspect.isroutine(owner)
        is_opaque = is_code or isinstance(owner, torch.Tensor | torch.jit.ScriptModule)
        if is_opaque or id(owner) in seen or not hasattr(owner, "__dict__"):
            return
        seen.add(id(owner))
        self._stores[path] = vars(owner)
        parts = {key: value for key, value in vars(owner).items() if key not in _BOOKKEEPING}
        if isinstance(owner, torch.nn.Module):
            self._stores[f"{path}."] = owner._buffers
            parts |= owner._modules
        elif type(owner).__module__.partition(".")[0] in {"logging", "threading", "torch"}:
            del self._stores[path]  # shared with the whole program
            return
        for key, part in parts.items():
            for inner, leaf in pytree.tree_leaves_with_path(part):
                self._collect(leaf, f"{path}.{key}{pytree.keystr(inner)}", seen)

    def _held(self) -> dict[Place, Any]:
        return {
            (path, key): value
            for path, store in self._stores.items()
            for key, value in store.items()
            if key not in _BOOKKEEPING
        }

    def _put(self, values: dict[Place, Any]) -> None:
        for path, key in self._held().keys() - values.keys():
            del self._stores[path][key]
        for (path, key), value in values.items():
            self._stores[path][key] = value

    def reset(self) -> None:
        self._put(_copied(self._start))

    def play(self, calls: Sequence[Arrays]) -> list[Arrays]:
        """PyTorch's own outputs for these calls, made in order from the starting state."""
        self.reset()
        return [self._step(feeds) for feeds in calls]

    def _step(self, feeds: Arrays) -> Arrays:
        torch.backends.mha.set_fastpath_enabled(self._is_fast)
        with torch.no_grad():
            outputs = self.subject.call([*map(torch.tensor, feeds.values())], eager=True)
        return {name: value.numpy(force=True).copy() for name, value in outputs.items()}

    def find_state(self, one: Arrays, other: Arrays) -> dict[Place, State | None]:
        """The attributes that carry something from call to call. None if one cannot be tensors."""
        runs, held = [], []
        for calls in ([one], [other, one, one]):
            self.reset()
            for feeds in calls:
                runs.append(self._step(feeds))
                held.append(_copied(self._held()))
        remembers = not (same(runs[0], runs[2]) and same(runs[0], runs[3]))
        # If no output changed, a cache is no state. A counter is, since it may matter later.
        first, *later = held if remembers else held[2:]
        changing = [p for p in first if not all(same(first[p], then.get(p)) for then in later)]
        return {p: self._as_state(p, [then.get(p) for then in held]) for p in changing}

    def _as_state(self, place: Place, seen: list[Any]) -> State | None:
        rows, layouts = zip(*map(pytree.tree_flatten, seen), strict=True)
        kinds = {type(leaf) for row in rows for leaf in row}
        if not kinds <= {torch.Tensor, int, float} or any(one != layouts[0] for one in layouts):
            return None
        before, layout = pytree.tree_flatten(self._start.get(place))
        starts, growing = {}, {}
        for index, values in enumerate(zip(*rows, strict=True)):
            name = plain_name(f"state_{place}_{index if len(rows[0]) > 1 else ''}")
            arrays = [torch.as_tensor(value).numpy() for value in values]
            sizes = [set(some) for some in zip(*(array.shape for array in arrays), strict=False)]
            start = np.zeros(
                [min(some) if len(some) == 1 else 0 for some in sizes], arrays[0].dtype
            )
            if layout == layouts[0] and before[index] is not None:
                given = np.asarray(before[index], start.dtype)
                start = given if given.ndim == start.ndim else start + given.sum()
            starts[name] = start
            growing[name] = [i for i, some in enumerate(sizes) if some != {start.shape[i]}]
        return State(place, pytree.tree_map(lambda _: 0, seen[0]), starts, growing)

    def inputs(self, feeds: Arrays) -> tuple[torch.Tensor, ...]:
        self.reset()
        return tuple(map(torch.tensor, (feeds | zeros(self.state)).values()))

    def traced(self, feeds: Arrays) -> Any:
        """Tracing a function is much quicker, but a function cannot call a scripted module."""
        target = self if self.has_scripts else lambda *inputs: self(*inputs)
        return torch.jit.trace(target, self.inputs(feeds), check_trace=False)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not self.watch:
            return self._call(inputs)
        patches = self.patches.applied() if self.patches else contextlib.nullcontext()
        with patches, self.watch.watching():
            results = self._call(mark(inputs))
        met = self.watch.conditions
        return *results, *(met[site][visit].bool() for site, visit in self.conditions)

    def _call(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        count, before = len(self.subject.slots), self._held()
        carried = iter(inputs[count:])
        for state in self.state:
            leaves = [_shifted(next(carried).clone(), start, 1) for start in state.starts.values()]
            path, key = state.place
            self._stores[path][key] = pytree.tree_unflatten(
                leaves, pytree.tree_structure(state.nest)
            )
        torch.backends.mha.set_fastpath_enabled(False)  # its fused kernels have no ONNX form
        outputs = self.subject.call([tensor.clone() for tensor in inputs[:count]], eager=False)
        results, after = [outputs[name] for name in self.outputs], self._held()
        for state in self.state:
            leaves = pytree.tree_leaves(after[state.place])
            for leaf, start in zip(leaves, state.starts.values(), strict=True):
                results.append(
                    _shifted(leaf if torch.is_tensor(leaf) else torch.tensor(leaf), start, -1)
                )
        self._put(before)
        return tuple(result.clone() for result in results)


def zeros(state: Sequence[State]) -> Arrays:
    return {name: np.zeros_like(start) for one in state for name, start in one.starts.items()}


def _shifted(tensor: torch.Tensor, start: np.ndarray, sign: int) -> torch.Tensor:
    """A file's state starts as zeros, so it holds the distance from the module's own start."""
    if not start.any():
        return tensor
    return (
        tensor ^ torch.tensor(start) if start.dtype == bool else tensor + torch.tensor(sign * start)
    )


def _copied(nest: Any) -> Any:
    """Copies containers and plain tensors. What two attributes share, their copies share."""
    leaves = pytree.tree_leaves(nest)
    copies = {id(x): x.detach().clone() if type(x) is torch.Tensor else x for x in leaves}
    copies |= {id(x): x.copy() for x in leaves if isinstance(x, np.ndarray)}
    return copy.deepcopy(nest, copies)


def same(one: Any, other: Any) -> bool:
    """Whether two nests hold exactly the same numbers."""
    numeric = torch.Tensor | np.ndarray | int | float
    ours, theirs = (
        [np.asarray(x) for x in pytree.tree_leaves(nest) if isinstance(x, numeric)]
        for nest in (one, other)
    )
    return [(x.shape, x.tobytes()) for x in ours] == [(x.shape, x.tobytes()) for x in theirs]
