"""The state of modules: copies of it, and buffers that change their shape."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .digest import compute_digest


def clone_state(module: nn.Module) -> dict[str, Any]:
    return {
        key: value.clone()
        if isinstance(value, Tensor) and not is_lazy(value)
        else value
        for key, value in module.state_dict().items()
    }


class ResizableModule(nn.Module):
    """A module whose buffers take the shapes of the state that it loads."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, buffer.new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ModuleWithFlags(ResizableModule):
    """A module whose boolean attributes ``flags`` are part of its state. Reading a
    buffer instead would wait for the device.
    """

    flags: tuple[str, ...]

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in self.flags:
            state[prefix + name] = torch.tensor(getattr(self, name), device='cpu')

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in self.flags:
            setattr(
                self, name, bool(state_dict.pop(prefix + name, getattr(self, name)))
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def move_state_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Each copy from a GPU waits for it, so tensors of one type go together."""
    out, groups = dict(state), defaultdict(list)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.device.type != 'cpu':
            if not is_lazy(value) and value.layout == torch.strided:
                groups[value.device, value.dtype].append(name)
            else:
                out[name] = value.cpu()
    for names in groups.values():
        flat = torch.cat([state[name].flatten() for name in names]).cpu()
        parts = flat.split([state[name].numel() for name in names])
        for name, part in zip(names, parts, strict=True):
            out[name] = part.view(state[name].shape).clone()
    return out


def rename_state_keys(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Renames the state of a model that is compiled where ``module`` is not, or
    the other way round.
    """
    names = {name.replace('_orig_mod.', ''): name for name in module.state_dict()}
    return {names.get(k.replace('_orig_mod.', ''), k): v for k, v in state.items()}


def can_load(module: nn.Module, state: dict[str, Any]) -> bool:
    """Whether ``state`` has the module's parameters, and the same frozen ones."""
    return set(state) == set(module.state_dict()) and all(
        state[name].shape == p.shape and (p.requires_grad or p.equal(state[name].to(p)))
        for name, p in module.named_parameters()
        if not is_lazy(p)
    )


@contextmanager
def preserve_frozen_parameters(module: nn.Module) -> Iterator[None]:
    """Puts back the parameters that require no gradient."""
    frozen = [
        (p, p.clone())
        for p in module.parameters()
        if not (p.requires_grad or is_lazy(p))
    ]
    yield
    with torch.no_grad():
        for p, value in frozen:
            if p.shape == value.shape:
                p.copy_(value)


def compute_state_digest(module: nn.Module) -> int:
    """The same in single and double precision."""
    modules = list(module.modules())
    # As `parameters()` and `buffers()`, which take longer than the hashing.
    stored = [m._parameters for m in modules] + [m._buffers for m in modules]
    found = {id(v): v for tensors in stored for v in tensors.values() if v is not None}
    reals, others = [], []
    with torch.no_grad():
        for value in found.values():
            if not is_lazy(value) and value.is_floating_point():
                reals.append(value.ravel().float())
            elif not is_lazy(value):
                others.append(value.ravel().long())
        # Two copies from the device serve all tensors.
        joined = [torch.cat(part) for part in (reals, others) if part]
    flags = [
        getattr(m, n)
        for m in modules
        if isinstance(m, ModuleWithFlags)
        for n in m.flags
    ]
    return compute_digest(joined, flags)


class InitialState:
    """Lets a second fit start where the first did. What the first has learned
    may include labels that the second holds out.
    """

    _start: dict[str, Any] | None = None
    _end: int | None = None

    def get_state(self, module: nn.Module) -> dict[str, Any]:
        """The module's own state, unless that is what the last fit left."""
        if self._start is not None and self._end == compute_state_digest(module):
            return self._start
        return clone_state(module)

    def record(self, start: dict[str, Any], trained: nn.Module) -> None:
        self._start, self._end = move_state_to_cpu(start), compute_state_digest(trained)
