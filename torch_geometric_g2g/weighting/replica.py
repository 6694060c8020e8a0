"""Shallow copies of a model, which share its parameters but not its attributes.

A weighted forward pass changes a replica and never the model. So threads do not
disturb each other, and a checkpointed layer still finds its weights when the
backward pass runs it again.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CONTAINER_TYPES = frozenset({list, tuple, dict, MethodType, FunctionType, partial})


def bind_weakly(function: Callable, module: nn.Module) -> Callable:
    """A method that can be stored on its module without keeping it alive."""
    owner = weakref.ref(module)
    return lambda *args, **kwargs: function(owner(), *args, **kwargs)


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper that ``torch.compile`` returns."""
    inner = module._modules['_orig_mod'] if '_orig_mod' in module._modules else None  # noqa: SIM401
    return module if inner is None else inner


def get_cache_overrides(module: nn.Module) -> dict[str, Any]:
    """The attributes that keep a PyG layer from reusing an earlier graph."""
    if 'cached' not in vars(module):
        return {}
    stored = [key for key in vars(module) if key.startswith('_cached')]
    return {'cached': False, **dict.fromkeys(stored)}


class ModuleReplicas(dict[nn.Module, nn.Module]):
    """Maps each module of ``model`` to its replica.

    ``replace`` maps parameters or buffers, by ``id``, to what the replicas use in
    their place. Compiled modules run eagerly: compiled code has no second
    derivative, and would not see a replica.
    """

    def __init__(
        self,
        model: nn.Module,
        replace: dict[int, Tensor] | None = None,
        training: bool | None = None,
    ) -> None:
        self.root = self._add(model, replace, training)
        for replica in set(self.values()):
            state = vars(replica)
            for key in state.keys() - _BASE_ATTRIBUTES:
                if type(state[key]) in _CONTAINER_TYPES:
                    state[key] = self._redirect(state[key])

    def _add(
        self, module: Any, replace: dict[int, Tensor] | None, training: bool | None
    ) -> Any:
        if module is None or module in self:
            return self.get(module)
        if (inner := unwrap_compiled(module)) is not module:
            self[module] = self._add(inner, replace, training)
            return self[module]
        replica = self[module] = object.__new__(type(module))
        state = vars(replica)
        state.update(vars(module))
        state.update(get_cache_overrides(module))
        state.pop('_compiled_call_impl', None)
        state['_modules'] = {
            name: self._add(child, replace, training)
            for name, child in module._modules.items()
        }
        for kind in ('_parameters', '_buffers') if replace else ():
            assert replace is not None
            state[kind] = {k: replace.get(id(v), v) for k, v in state[kind].items()}
        if training is not None:
            state['training'] = training
        return replica

    def _redirect(self, value: Any) -> Any:
        """Points plain lists of layers, and stored functions, at the replicas."""
        kind = type(value)
        if isinstance(value, nn.Module):
            return self.get(value, value)
        if kind is MethodType and isinstance(value.__self__, nn.Module):
            return self.bind(value.__func__, self.get(value.__self__, value.__self__))
        if kind is FunctionType and value.__closure__:
            return self._rebind_closure(value)
        if kind is partial:
            parts = self._redirect([value.func, value.args, value.keywords])
            return partial(parts[0], *parts[1], **parts[2])
        if kind not in (list, tuple, dict):
            return value
        old = list(value.values()) if kind is dict else value
        new = [self._redirect(item) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        return dict(zip(value, new, strict=True)) if kind is dict else kind(new)

    def _rebind_closure(self, function: Any) -> Any:
        cells = list(function.__closure__)
        for number, cell in enumerate(cells):
            with suppress(ValueError):  # The cell is empty.
                if (
                    isinstance(stored := cell.cell_contents, nn.Module)
                    and stored in self
                ):
                    cells[number] = CellType(self[stored])
        if all(a is b for a, b in zip(cells, function.__closure__, strict=True)):
            return function
        parts = function.__globals__, function.__name__, function.__defaults__
        out = FunctionType(function.__code__, *parts, tuple(cells))
        out.__kwdefaults__ = function.__kwdefaults__
        return out

    bind: Any = staticmethod(bind_weakly)


class _IndependentReplicas(ModuleReplicas):
    bind = staticmethod(MethodType)


def clone_model(model: nn.Module) -> nn.Module:
    """A replica with parameters and buffers of its own. Unlike ``deepcopy``, it
    takes a model that keeps an activation in an attribute.
    """
    tensors = [*model.parameters(), *model.buffers()]
    return _IndependentReplicas(model, {id(t): copy.deepcopy(t) for t in tensors}).root


@contextmanager
def override_attributes(module: nn.Module, **values: Any) -> Iterator[None]:
    """Sets existing attributes of a module for the length of a block."""
    before = {key: vars(module)[key] for key in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)
