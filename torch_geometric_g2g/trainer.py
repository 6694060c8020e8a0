import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.loader import NodeLoader

from .bilevel.result import FitResult, Score
from .data.from_pyg import check_data, get_device
from .data.masks import select_node_type
from .fit.inputs import Problem, read_problem
from .fit.pipeline import run_baseline, run_fit
from .fit.prediction import propagate_labels, run_model
from .fit.settings import Settings
from .learners.laplacian import LaplacianRegInner
from .serialization import migrations
from .serialization.files import PathLike
from .tasks.collate import collate_graphs
from .tasks.loaders import count_seed_nodes

log = logging.getLogger('torch_geometric_g2g')


@dataclass(eq=False, repr=False)  # An error about an argument then names this class.
class BilevelTrainer(Settings):
    r"""Trains a :class:`G2GTransform` so that an inner learner, trained on its
    graph, does well on other labels (Algorithm 1 of the paper).

    Args:
        transform (G2GTransform): The transform to train, in place.
        inner (torch.nn.Module): A :class:`LaplacianRegInner`, or a model that
            :class:`EdgeWeighted` supports. It is trained in place.
        outer_steps (int, optional): The most updates of the transform, with the
            warm-up. (default: :obj:`10` for nodes, or :obj:`16` with several
            relations, and up to :obj:`12` more while the warm-up improves fast;
            :obj:`20` for links; :obj:`48` for many graphs or samples)
        warmup_steps (int, optional): For node labels, how many of them use the
            Laplacian and a linear GCN in place of the model. (default: four
            fifths, rounded down)
        inner_steps (int, optional): Inner updates in each outer step, with
            the unrolled ones. (default: :obj:`4` for a warm start, and else
            :obj:`100`)
        unroll_steps (int): How many of the last inner updates are
            differentiated through. (default: :obj:`2`)
        hypergradient (str, optional): :obj:`"unroll"`; :obj:`"implicit"`,
            for the Laplacian; or :obj:`"direct"`, which holds a model's
            parameters fixed. (default: implicit where there is an exact
            solution, and else unrolled)
        warm_start (bool): Keeps one model for each fold from step to step.
            :obj:`False` restarts from random weights at every step.
            (default: :obj:`True`)
        reshuffle (bool): Pools the inner and outer labels, makes each quarter
            the outer set in turn, and trains the final model on all.
            :obj:`False` keeps the two sets, and trains the final model on the
            inner one. (default: :obj:`True`)
        patience (int, optional): Outer steps without a better validation loss
            after which the warm-up, or the fit, ends. (default: :obj:`20`)
        epochs (int): The most epochs for the final model and the control.
            Each stops after 50 without a better validation loss, or after 20 for
            many graphs or samples.
            (default: :obj:`200`)
        fallback (bool): Keeps the given graph unless the learned one does
            better on validation. (default: :obj:`True`)
        task (str, optional): :obj:`"classification"`, :obj:`"multilabel"` or
            :obj:`"regression"`. (default: from the labels and the model)
        loss (callable, optional): :obj:`loss(out, y)`, for a model's training,
            the outer loss and selection. (default: by the task)
        penalty (callable, optional): :obj:`penalty(edge_index, edge_weight)`,
            added to the outer loss.
        inner_optimizer (callable, optional): Makes an :class:`Adam`,
            :class:`AdamW` or :class:`SGD` from parameters. (default: Adam at
            rate 0.01, with weight decay 5e-4 for node labels; at 0.1 for the
            Laplacian)
        outer_optimizer (callable, optional): Makes any optimiser from
            parameters. (default: AdamW at rate 0.03 with weight decay 0.5)
        max_nodes (int): The outer steps of a larger graph are on sampled
            subgraphs of this size. (default: :obj:`50_000`)
        subgraphs (int, optional): Subgraphs in each outer step, which
            processes share. (default: one for each process)
        callback (callable, optional): Called with each :class:`Step`.
        device (torch.device, optional): Where to train. (default: CUDA if
            there is one)
        seed (int, optional): Fixes the fit, given the model's first weights.
            (default: taken from the state of torch's generator, which is not
            advanced)
        progress (bool): Shows a progress bar on a terminal.
            (default: :obj:`True`)
        forward (callable, optional): :obj:`forward(model, data)` returns the
            model's output. (default: the model gets a whole :obj:`Data`, or the
            attributes that its :obj:`forward` names)
        metric (str or callable, optional): :obj:`"accuracy"`, :obj:`"f1"`,
            :obj:`"auroc"`, :obj:`"ap"`, :obj:`"r2"`, :obj:`"mae"`, or
            :obj:`metric(out, y)`, for which higher is better. It is reported, and
            picks the epoch and the graph. (default: the loss picks)
        batch_size (int, optional): Examples in a mini-batch. (default: a
            loader's, or :obj:`64` graphs; all links; all labelled nodes, or
            :obj:`2048` of a graph with over four million edges)
        level (str, optional): What is labelled: :obj:`"node"`, :obj:`"link"` or
            :obj:`"graph"`. (default: from the data)
        regularizer (callable, optional): :obj:`regularizer(model)` returns a scalar
            that is added to the inner loss. It gets the copy of the model that is
            training, after its forward pass.
        train_fn (callable, optional): :obj:`train_fn(model, data)` trains in place, and
            replaces the built-in loop for the final model and the control. It gets an
            :class:`EdgeWeighted` around a copy of :obj:`inner`, and transformed
            training data. A fit calls it at most three times.

    Example:
        >>> from torch_geometric.nn import GCN
        >>> from torch_geometric_g2g.datasets import noisy_communities
        >>> data = noisy_communities(1000)
        >>> trainer = BilevelTrainer(G2GTransform(), GCN(-1, 16, 2, 4), seed=0)
        >>> result = trainer.fit(data)
        >>> result.learned.loss < result.given.loss
        True
        >>> trainer.predict(data).shape
        torch.Size([1000, 4])
    """

    def fit(
        self,
        data: Any,
        *,
        val: Any = None,
        inner_mask: Any = None,
        outer_mask: Any = None,
        val_mask: Any = None,
        split: int | None = None,
        checkpoint: PathLike | None = None,
    ) -> FitResult:
        r"""Trains the transform afresh, then the model on its graph, and a
        control on the given graph.

        If it is interrupted, the transform has its best state so far and the
        model is as it was passed in. A second fit starts where the first did,
        unless you have changed the model's weights since.

        Args:
            data (Data, HeteroData, Dataset or DataLoader): Graphs with labels on
                nodes, on pairs, or on whole graphs.
            val (optional): Data of the same kind, whose labels only select.
            inner_mask (torch.Tensor, optional): The nodes or graphs that train the
                inner learner, as booleans, ids or :obj:`{node_type: ids}`. With
                it, no mask of the data is
                read. (default: :obj:`data.train_mask`)
            outer_mask (torch.Tensor, optional): Those that train the transform.
                (default: a quarter of the inner ones)
            val_mask (torch.Tensor, optional): Those that only select. (default:
                :obj:`data.val_mask`, or else another quarter of the inner ones)
            split (int, optional): The column of masks :obj:`[N, splits]`.
            checkpoint (str or path, optional): A file that is written at
                every outer step. If it exists, the fit resumes from it.
        """
        masks = dict(inner_mask=inner_mask, outer_mask=outer_mask, val_mask=val_mask)
        with self._prepare_fit(checkpoint, data, val, masks, split) as problem:
            result = run_fit(problem, self._start)
        if problem.process_group.rank == 0:
            log.info('%s', result)
        return result

    def baseline(
        self,
        data: Any,
        *,
        val: Any = None,
        inner_mask: Any = None,
        outer_mask: Any = None,
        val_mask: Any = None,
        split: int | None = None,
    ) -> Score:
        r"""Trains a copy of the model as :meth:`fit` trains its control, on
        :obj:`data` exactly as it is, and changes nothing. With it, a graph from
        elsewhere can be set beside a fit. The arguments are those of :meth:`fit`.
        """
        masks = dict(inner_mask=inner_mask, outer_mask=outer_mask, val_mask=val_mask)
        with self._prepare_fit(None, data, val, masks, split) as problem:
            return run_baseline(problem)

    def _prepare_fit(
        self, checkpoint: PathLike | None, *inputs: Any
    ) -> AbstractContextManager[Problem]:
        self.validate()  # Attributes may have been set since the constructor.
        return read_problem(self, self._start, checkpoint, *inputs)

    @torch.no_grad()
    def predict(self, data: Any, mask: Any = None) -> Tensor:
        r"""Applies the transform, then the inner learner.

        Args:
            data (Data, HeteroData, Dataset or DataLoader): Graphs, raw or
                transformed. A loader's are read in the order that it gives.
            mask (torch.Tensor, optional): The nodes of :obj:`data` whose labels the
                Laplacian spreads, or that a model with an argument :obj:`y` sees.
                (default: those of the fit, or for a model :obj:`data.train_mask`)

        Returns:
            Scores or values, with a row for each node, graph, or column of
            :obj:`edge_label_index`, on the device of :obj:`data`.
        """
        if isinstance(data, DataLoader):
            # The seed nodes of a sampled batch come first.
            is_sampled = isinstance(data, NodeLoader)
            return torch.cat(
                [
                    self.predict(batch)[
                        : count_seed_nodes(batch) if is_sampled else None
                    ]
                    for batch in data
                ]
            )
        if isinstance(data, (list, tuple, torch.utils.data.Dataset)) and mask is None:
            batches = DataLoader(data, self.batch_size or 64, collate_fn=collate_graphs)  # type: ignore[arg-type]
            return self.predict(batches)
        check_data(data)
        data, masks = select_node_type(data, {'mask': mask})
        data_device, data, mask = get_device(data), self.transform(data), masks['mask']
        if isinstance(self.inner, LaplacianRegInner):
            with torch.autocast(data_device.type, enabled=False):
                return propagate_labels(self, self.inner, data, mask).to(data_device)
        return run_model(
            self, self.inner, data, mask, vars(self).setdefault('_plans', {})
        ).to(data_device)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != '_plans'}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.migrate_trainer_attributes(state))

    def __repr__(self) -> str:
        return f'{type(self).__name__}({self.transform}, {type(self.inner).__name__})'
