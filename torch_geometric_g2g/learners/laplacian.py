"""Laplacian regularisation: the solver, and the labels that it saves."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.input_graph import InputGraph
from ..data.objective import KINDS, Kind, Objective
from ..ops.conjugate_gradient import solve
from ..ops.graph import Graph
from ..ops.sparse import SparseMatrix
from ..parts.pair_sampler import compute_feature_digest
from ..utils.module_state import ResizableModule
from ..utils.validation import check_choice, check_counts
from .query import Query


class LaplacianRegInner(ResizableModule):
    r"""Laplacian regularisation, equation 5 of the paper: the predictions
    :math:`\hat{\mathbf{Y}}` minimise

    .. math::
        \frac{1}{|V|} \sum_{i \in V} \ell(\hat{\mathbf{Y}}_i, \mathbf{Y}_i)
        + \frac{\lambda}{|E|} \left( \sum_{(i, j) \in E} A_{ij}
        \| \hat{\mathbf{Y}}_i - \hat{\mathbf{Y}}_j \|^2
        + 2 \rho \| \hat{\mathbf{Y}} \|^2 \right)

    over the labelled nodes :math:`V`. With the squared loss, labels are
    one-hot for classes, and centred; the minimiser comes from conjugate
    gradients, and its gradient from one more solve.

    It has no parameters. After a fit its state holds the labels that
    :meth:`BilevelTrainer.predict` spreads. Centring favours rare classes, so a fit
    leaves one-hot labels uncentred if that has a lower validation loss.

    Args:
        lam (float): The regularisation strength :math:`\lambda`.
            (default: :obj:`1.0`)
        ridge (float): :math:`\rho`, which pulls nodes far from any label
            towards the mean label. (default: :obj:`0.02`)
        normalize (bool): Divides each :math:`\hat{\mathbf{Y}}_i` in the sum
            over edges by the root of its degree, and :math:`\lambda` by the
            number of nodes instead of :math:`|E|`, so that the scale of the
            weights does not matter. (default: :obj:`True`)
        loss (str): :obj:`"squared"`, or :obj:`"cross_entropy"`, which has no
            exact solution and is unrolled by the trainer.
            (default: :obj:`"squared"`)
        tolerance (float, optional): The relative residual at which a solve
            stops; outer steps use its square root. (default: 6e-6 in single
            and 2e-12 in double precision)
        max_steps (int): The limit on conjugate gradient steps.
            (default: :obj:`1000`)

    Example:
        >>> path = torch.tensor([[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]])
        >>> y, mask = torch.tensor([0, -1, -1, 1]), torch.tensor([0, 3])
        >>> LaplacianRegInner()(y, path, mask).argmax(1)
        tensor([0, 0, 1, 1])
    """

    __module__ = 'torch_geometric_g2g'  # Pickles outlive a move of this file.

    nodes: Tensor
    labels: Tensor
    columns: Tensor
    fitted_on: Tensor

    def __init__(
        self,
        lam: float = 1.0,
        *,
        ridge: float = 0.02,
        normalize: bool = True,
        loss: Literal['squared', 'cross_entropy'] = 'squared',
        tolerance: float | None = None,
        max_steps: int = 1000,
    ) -> None:
        super().__init__()
        check_choice('loss', loss, 'squared', 'cross_entropy')
        check_counts(1, max_steps=max_steps)
        if not (lam > 0 and ridge >= 0):
            raise ValueError(
                f"'lam' is {lam} and 'ridge' is {ridge}. Make "
                "'lam' positive, and 'ridge' at least 0"
            )
        self.lam, self.ridge, self.normalize = lam, ridge, normalize
        self.loss, self.tolerance, self.max_steps = loss, tolerance, max_steps
        self.register_buffer('nodes', torch.empty(0, dtype=torch.long))
        self.register_buffer('labels', torch.empty(0, dtype=torch.float64))
        self.register_buffer('columns', torch.empty(0, dtype=torch.long))
        # The kind of task, the number of nodes, the features' fingerprint and, from
        # format 5, whether labels are not centred.
        self.register_buffer('fitted_on', torch.empty(0, dtype=torch.long))

    def forward(
        self,
        y: Tensor,
        edge_index: Tensor,
        mask: Tensor,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        r"""Returns the exact minimiser: class scores or values :obj:`[N, C]`.

        Args:
            y (torch.Tensor): Integer classes :obj:`[N]`, or real values
                :obj:`[N]` or :obj:`[N, C]`. Only :obj:`y[mask]` is read.
            edge_index (torch.Tensor): Edges :obj:`[2, E]`.
            mask (torch.Tensor): The labelled nodes, as booleans or ids.
            edge_weight (torch.Tensor, optional): Weights :obj:`[E]`, which may
                require gradients. (default: all 1)
        """
        nodes = torch.arange(len(y), device=y.device)[mask]
        known = y[nodes].view(len(nodes), -1)
        if y.is_floating_point() or known.size(1) > 1:
            columns = torch.arange(known.size(1), device=y.device)
            objective = Objective(
                'regression', columns, has_missing=bool(known.isnan().any())
            )
        else:
            nodes, known = nodes[known[:, 0] >= 0], known[known >= 0]
            objective = Objective('classification', known.unique())
        weight = torch.ones_like(edge_index[0]) if edge_weight is None else edge_weight
        weight = weight.to(torch.result_type(weight * 1.0, known))
        graph = Graph(edge_index.long(), weight, len(y))
        return self.propagate(objective, graph, nodes, known)

    def propagate(
        self,
        objective: Objective,
        graph: Graph,
        nodes: Tensor,
        y: Tensor,
        low_precision: bool = False,
        is_centered: bool = True,
    ) -> Tensor:
        if self.loss != 'squared':
            raise ValueError(
                "loss='cross_entropy' has no exact solution. Use it "
                "in a BilevelTrainer with hypergradient='unroll'"
            )
        if objective.has_missing and not low_precision:
            # Each column has labelled nodes of its own, and so its own system.
            single = Objective(objective.kind, objective.columns[:1])
            columns = [
                self.propagate(single, graph, nodes[is_known], column[is_known, None])
                if is_known.any()
                else graph.weight.new_zeros(graph.shape[0], 1)
                for column, is_known in zip(y.t(), ~y.t().isnan(), strict=True)
            ]
            return torch.cat(columns, 1)
        diagonal, adjacency, _ = self.build_quadratic_form(graph)
        targets = objective.to_targets(y).to(diagonal.dtype)
        mean = targets.mean(0)
        label_weight = self._get_edge_count(graph) / (2 * self.lam * len(nodes))
        diagonal = diagonal.index_add(
            0, nodes, diagonal.new_full(nodes.shape, label_weight)
        )
        targets = targets - mean if is_centered else targets
        rhs = targets.new_zeros(len(diagonal), len(mean)).index_copy(
            0, nodes, label_weight * targets
        )
        tolerance = self.tolerance or torch.finfo(rhs.dtype).eps ** 0.75
        out = solve(
            diagonal.clamp_min(1e-12),
            adjacency,
            rhs,
            tolerance**0.5 if low_precision else tolerance,
            self.max_steps,
        )
        return objective.to_output(out, mean)

    def build_quadratic_form(self, graph: Graph) -> tuple[Tensor, SparseMatrix, float]:
        """The regulariser is ``c * tr(Y^T (diag(d) - A) Y)``: returns
        ``d``, ``A`` and ``c``.
        """
        adjacency = graph.symmetric_adjacency
        degree = adjacency.sum_rows()
        if self.normalize:
            scale = degree.clamp_min(1e-12).rsqrt()
            adjacency, degree = (
                adjacency.scale(scale, scale),
                (degree > 0).to(degree.dtype),
            )
        return (
            degree + self.ridge,
            adjacency,
            2 * self.lam / self._get_edge_count(graph),
        )

    def build_inner_loss(
        self,
        objective: Objective,
        graph: Graph,
        nodes: Tensor,
        y: Tensor,
        is_centered: bool = True,
    ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """Equation 5 as a function of the predictions, and the mean label
        that they are relative to.
        """
        diagonal, adjacency, strength = self.build_quadratic_form(graph)
        targets = objective.to_targets(y).to(diagonal.dtype)
        squared = self.loss == 'squared' or objective.kind == 'regression'
        mean = targets.mean(0)
        offset = mean * is_centered
        data_loss = (
            F.cross_entropy
            if objective.kind == 'classification'
            else F.binary_cross_entropy_with_logits
        )

        def compute_loss(out: Tensor) -> Tensor:
            predicted = out.index_select(0, nodes)
            if objective.has_missing:
                predicted = predicted.where(~y.isnan(), predicted.detach())
            fit = (
                (predicted - targets + offset).square().sum(1).mean()
                if squared
                else data_loss(predicted, targets)
            )
            return (
                fit
                + strength * (out * (diagonal[:, None] * out - adjacency @ out)).sum()
            )

        return compute_loss, mean if squared else torch.full_like(mean, 0.5)

    @property
    def kind(self) -> Kind | None:
        return KINDS[int(self.fitted_on[0])] if len(self.fitted_on) else None

    @property
    def is_centered(self) -> bool:
        """Whether the fit selected centred one-hot labels, or plain ones."""
        return not self.fitted_on[3:].any()

    def cache_labels(
        self,
        objective: Objective,
        graph: InputGraph,
        kind: int,
        labels: Query,
        is_centered: bool,
    ) -> None:
        """Keeps the labels of a fit, at nodes of the type ``kind``."""
        nodes = graph.node_types[kind]
        metadata = [
            KINDS.index(objective.kind),
            nodes.stop - nodes.start,
            compute_feature_digest(graph, labels.index),
            int(not is_centered),
        ]
        state = {
            'nodes': labels.index - nodes.start,
            'labels': labels.y.cpu().double(),
            'columns': objective.columns,
            'fitted_on': labels.index.new_tensor(metadata),
        }
        self.load_state_dict(state)

    def get_cached_labels(
        self, graph: InputGraph, kind: int
    ) -> tuple[Objective, Tensor, Tensor]:
        """The objective, the labelled nodes and their labels, as in the fit."""
        fitted, node_type = self.fitted_on.tolist(), graph.node_types[kind]
        nodes = self.nodes.to(graph.device) + node_type.start
        if (
            not fitted
            or node_type.stop - node_type.start < fitted[1]
            or compute_feature_digest(graph, nodes) != fitted[2]
        ):
            why = (
                "'data' is not the graph that it was fitted on, with or without new "
                'nodes at the end'
                if fitted
                else 'it has not been fitted'
            )
            raise ValueError(
                f'The Laplacian has no labels to spread: {why}. Pass '
                "the labelled nodes of 'data' as 'mask'"
            )
        objective = Objective(
            KINDS[fitted[0]],
            self.columns.to(graph.device),
            has_missing=bool(self.labels.isnan().any()),
        )
        dtype = torch.long if objective.kind == 'classification' else graph.dtype
        return objective, nodes, self.labels.to(graph.device, dtype)

    def _get_edge_count(self, graph: Graph) -> int:
        return graph.shape[0] if self.normalize else max(len(graph.weight), 1)

    def __repr__(self) -> str:
        options = f'lam={self.lam}, ridge={self.ridge}, loss={self.loss!r}'
        return f'{type(self).__name__}({options})'
