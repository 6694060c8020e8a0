"""What a task reads from the trainer and the user's model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.from_pyg import normalize_edge_format
from ..data.labels import mask_labels, read_labels
from ..data.metrics import Metric
from ..data.objective import Kind, Loss, Objective
from ..learners.query import Instance
from ..weighting.errors import UnsupportedModelError
from ..weighting.inputs import Inputs, cast_for_model, get_float_dtype, get_model_device
from ..weighting.probe import build_runnable_sample, find_weight_attributes
from ..weighting.readout import are_probabilities, find_output_tensors
from ..weighting.replica import clone_model
from ..weighting.signature import Forward, SignatureCaller

Outputs = list[tuple[list[Any], Tensor]]


@dataclass
class Context:
    """``model`` is ``None`` for the Laplacian. ``BilevelTrainer`` documents the
    rest.
    """

    model: nn.Module | None
    forward: Forward | None
    device: torch.device
    seed: int
    kind: Kind | None = None
    loss: Loss | None = None
    metric: str | Metric | None = None
    reshuffle: bool = True
    max_nodes: int = 50_000
    batch_size: int | None = None
    #: Whether half of ``data.val_mask`` is the default outer set.
    split_validation: bool = False
    weight_attributes: tuple[str, ...] = ()
    #: A tiny graph on the user's model's device, which :meth:`probe_outputs` sets.
    sample: Inputs = field(init=False)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.model is None else get_float_dtype(self.model)

    def build_instance(self, raw: Any, visible: dict[Any, Tensor] | None) -> Instance:
        """The data as given, on the device and in the model's precision. Models and
        scorers get data from here alone, with the labels that :func:`mask_labels`
        leaves ``visible``.
        """
        data, bare = (
            self.convert(mask_labels(normalize_edge_format(raw), visible)),
            None,
        )
        for store in data.edge_stores:
            if (
                store.get('adj_t') is True
                and (store.get('edge_weight', 1) != torch.ones(())).any()
            ):
                bare = self.convert(mask_labels(raw, visible))
        return Instance(
            data, self.dtype, bare=bare, weight_attributes=self.weight_attributes
        )

    def convert(self, data: Any) -> Any:
        for store in data.stores:
            for name, value in list(store.items()):
                if isinstance(value, Tensor):
                    value = value.clone() if value.is_inference() else value.detach()
                if self.model is not None:
                    value = cast_for_model(self.model, name, value)
                store[name] = (
                    value.to(self.device) if hasattr(value, 'is_cuda') else value
                )
        return data

    def probe_outputs(self, data: Any, whole: bool = False) -> Outputs:
        """Runs the model on a tiny graph, which also sets the sizes of lazy layers.
        Returns its outputs for that, or for the ``whole`` of ``data``.
        """
        assert self.model is not None
        self.forward = forward = self.forward or SignatureCaller(
            self.model, set(data.keys())
        )
        data_device = get_model_device(self.model, self.device)
        try:
            sample = build_runnable_sample(self.model, forward, data, data_device)
        except UnsupportedModelError:
            raise
        except (
            RuntimeError,
            AssertionError,
            AttributeError,
            LookupError,
            TypeError,
        ) as error:
            x = data.node_stores[0].get('x')
            if 'x' not in data:
                raise ValueError(
                    f"'data.x' is missing, and 'inner' fails without it: {error!r}"
                ) from error
            if x is None or len(data.node_stores) > 1 or 'shape' not in str(error):
                raise ValueError(
                    f"'inner' fails on 'data' with {error!r}. If it has another "
                    "calling convention, pass 'forward'. Held-out labels in 'y' are "
                    '-1 or NaN'
                ) from error
            raise ValueError(
                f"'inner' fails on the {x.size(-1)} features of 'data.x': {error}. "
                f'Check that it has in_channels={x.size(-1)}'
            ) from error
        model_input = data.__copy__().to(data_device) if whole else sample.copy_data()
        found = find_output_tensors(
            forward(clone_model(self.model).eval(), model_input)
        )
        self.weight_attributes = find_weight_attributes(self.model, forward, sample)
        self.sample = sample
        return found

    def read_labels(
        self, y: Tensor, allowed: Tensor, outputs: Outputs | None, name: str = 'data.y'
    ) -> tuple[Objective, Tensor, Tensor, list[Any]]:
        """As :func:`read_labels`, with the path to the model's output for them. Of
        several outputs, that is the first of the labels' own width.
        """
        path: list[Any] = []
        width, probabilities = None, False
        if outputs is not None:
            label_width = (
                int(read_labels(y, allowed, self.kind, None, name)[0].columns[-1]) + 1
                if len(outputs) > 1
                else 0
            )
            path, out = min(
                outputs, key=lambda found: _count_columns(found[1]) != label_width
            )
            width, probabilities = _count_columns(out), are_probabilities(out)
        objective, labels, usable = read_labels(y, allowed, self.kind, width, name)
        probabilities |= (
            isinstance(self.loss, nn.BCELoss) or self.loss is F.binary_cross_entropy
        )
        objective = replace(
            objective,
            user_loss=self.loss,
            probabilities=probabilities,
            metric=self.metric,
        )
        return objective, labels, usable, path


def _count_columns(out: Tensor) -> int:
    return out.shape[1:].numel()


def filter_by_row_count(
    outputs: Outputs,
    count: int,
    what: str,
    hint: str,
    requested: Callable[[list[Any]], bool] = lambda path: True,
) -> Outputs:
    found = [
        (path, out) for path, out in outputs if len(out) == count and requested(path)
    ]
    if not found:
        raise ValueError(
            f"The output of 'inner' is not a tensor with one row for each {what}. "
            f'{hint}'
        )
    return found


def match_node_type(data: Any, name: str | None) -> Callable[[list[Any]], bool]:
    """Passes over the outputs that a dictionary holds under other node types."""
    others = {store._key for store in data.node_stores} - {name}
    return lambda path: not others & set(path)
