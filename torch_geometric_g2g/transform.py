from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.transforms import BaseTransform

from .bilevel.distributed import is_rank_zero
from .data.from_pyg import check_data, check_edges, get_device, normalize_edge_format
from .data.marker import check_untransformed, is_marked, is_transform_disabled
from .data.to_pyg import OutputEdges, build_output_data, build_output_edges
from .differentiable_edges import compute_learned_edges
from .output_cache import OutputCache
from .parts import report
from .parts.correlations import Correlations
from .parts.inference import predict_edges
from .parts.model import G2GModel, Options
from .parts.pair_features import ObservedWeight
from .parts.pair_statistics import MIN_NODES
from .parts.proposals import AllPairs, NearestNeighbors, Proposal, RandomPairs
from .parts.report import Audit, ScoredPairs
from .parts.retention import RETENTIONS
from .parts.scorer import PairScorer
from .pretraining import pretrain
from .serialization import migrations
from .serialization.config import ConfigSerializer
from .serialization.files import FORMAT_VERSION, PathLike, read_file, write_file
from .serving.node_index import NodeIndex, build_node_index
from .utils.module_state import InitialState, move_state_to_cpu
from .utils.rng import fork_rng
from .utils.validation import check_choice, check_counts

_FILE_KIND = 'G2GTransform'
_DERIVED_ENTRIES = ('model._extra_state', 'features.trusted', 'predictors.categorical')


class FittedState(NamedTuple):
    """What a fit gives its transform."""

    #: The ``state_dict`` of a ``G2GModel``.
    model: dict[str, Any]
    #: The state from which a user-defined scorer started.
    initial_scorer: dict[str, Any]
    #: Inputs with their learned edges, for the cache.
    outputs: Iterable[tuple[Any, list[OutputEdges]]] = ()


class G2GTransform(nn.Module, BaseTransform):
    r"""Replaces a graph by a learned one, as in "Supervised graph learning
    with bilevel optimization" (Ghanem, Keriven, Salmon and Vaiter).

    Each candidate pair gets the weight

    .. math::
        A_{ij} = \gamma \left( (\alpha(\mathbf{x}_i) - \alpha(\mathbf{x}_j))^2,
        A^{\mathrm{obs}}_{ij} \right),

    and the best pairs are retained. :class:`BilevelTrainer` trains it; until
    then it returns the graph as it is. :meth:`pretrained` needs no training.

    Args:
        in_channels (int): The number of features, or :obj:`-1` to take it
            from the data. (default: :obj:`-1`)
        hidden_channels (int): The hidden size of :math:`\alpha` and
            :math:`\gamma`. (default: :obj:`16`)
        embedding_channels (int): The output size of :math:`\alpha`.
            (default: :obj:`4`)
        num_samples (int): Random pairs to consider in each graph, drawn anew
            at each outer step. (default: :obj:`0`)
        num_neighbors (int): Nearest neighbours to consider for each node: so
            many by features, and so many by smoothed features.
            (default: :obj:`10`)
        complete (bool): Considers all pairs, in quadratic time and memory.
            (default: :obj:`False`)
        top_k (int or str, optional): How many pairs to retain, or :obj:`None` for
            all. :obj:`"auto"` retains only the pairs that are useful at full weight:
            at most twice the given edges, or a mean degree of 8. With a :obj:`retain`
            other than :obj:`"weight"`, it means 10. (default: :obj:`"auto"`)
        retain (str): The meaning of a number as :obj:`top_k`. :obj:`"weight"` keeps the
            observed pairs and each node's :obj:`top_k` best others, unless their weight
            is below 0.03 (after a fit with the Laplacian, 3% of both their nodes'
            heaviest). :obj:`"node"` keeps a pair that is among the :obj:`top_k` best of
            either node. :obj:`"graph"` keeps each graph's observed edges and its
            :obj:`top_k` best other pairs, as in the paper.
            (default: :obj:`"weight"`)
        pair_features (bool): Also shows :math:`\gamma` similarities, degrees
            and the agreement of predicted labels, and starts from a pre-trained
            prior. :obj:`False` is the paper's scorer. (default: :obj:`True`)
        directed (bool): Scores the two directions of a pair apart.
            (default: :obj:`False`)
        shared (bool): All samples have the same nodes, and get one graph, which
            is saved in the transform. (default: :obj:`False`)
        scorer (torch.nn.Module, optional): Replaces the built-in scorer. It is
            called as :obj:`scorer(x, edge_index, edge_weight)` on the candidate
            pairs, with their observed weights or 0, and returns one logit a pair.
        candidates (callable or list, optional): Functions from :obj:`data` to
            an :obj:`edge_index`, or built-in :doc:`parts <parts>`. They replace
            the neighbours and random pairs. Observed edges are always candidates.

    Example:
        >>> data = Data(x=torch.eye(3), edge_index=torch.tensor([[1, 0], [0, 1]]))
        >>> G2GTransform()(data).edge_weight
        tensor([1., 1.])
    """

    def __init__(
        self,
        in_channels: int = -1,
        *,
        hidden_channels: int = 16,
        embedding_channels: int = 4,
        num_samples: int = 0,
        num_neighbors: int = 10,
        complete: bool = False,
        top_k: int | Literal['auto'] | None = 'auto',
        retain: Literal['weight', 'node', 'graph'] = 'weight',
        pair_features: bool = True,
        directed: bool = False,
        shared: bool = False,
        scorer: nn.Module | None = None,
        candidates: Any = None,
    ) -> None:
        super().__init__()
        check_counts(-1, in_channels=in_channels)
        check_counts(0, num_samples=num_samples, num_neighbors=num_neighbors)
        check_counts(
            1, hidden_channels=hidden_channels, embedding_channels=embedding_channels
        )
        check_choice('retain', retain, *RETENTIONS)
        arguments = dict(
            hidden_channels=int(hidden_channels),
            embedding_channels=int(embedding_channels),
            num_samples=int(num_samples),
            complete=bool(complete),
            pair_features=bool(pair_features),
            **{
                k: v
                for k, v in dict(scorer=scorer, candidates=candidates).items()
                if v is not None
            },
        )
        if scorer is None:
            features = (
                (Correlations() if shared else None)
                if pair_features
                else ObservedWeight()
            )
            scorer = PairScorer(features, hidden_channels, embedding_channels)
        elif not isinstance(scorer, nn.Module):
            raise TypeError(
                f"'scorer' is a {type(scorer).__name__}. Pass a torch.nn.Module"
            )
        if candidates is None:
            candidates = [
                NearestNeighbors(int(num_neighbors)),
                RandomPairs(int(num_samples)),
            ]
        proposals = [*_as_list(candidates), *([AllPairs()] if complete else [])]
        options = Options(
            int(in_channels),
            int(num_neighbors),
            _resolve_top_k(top_k, retain),
            retain,
            bool(directed),
            bool(shared),
        )
        self.model = G2GModel(scorer, proposals, options)
        self._serializer, self._cache = ConfigSerializer(arguments), OutputCache()
        self._initial_scorer = InitialState()

    @classmethod
    def pretrained(cls, **options: Any) -> 'G2GTransform':
        r"""Returns a transform that cleans any graph as it is, with no labels, no
        fit and no network. A graph of fewer than 100 nodes passes unchanged.

        Args:
            **options: Arguments of :class:`G2GTransform`, such as :obj:`top_k`.
        """
        for name, default in (
            ('scorer', None),
            ('shared', False),
            ('pair_features', True),
        ):
            if options.get(name, default) is not default:
                raise ValueError(
                    "The pre-trained weights are the default scorer's. Leave out "
                    f"'{name}'"
                )
        with fork_rng(torch.device('cpu')):
            out = cls(**options)
        out.model.metadata.stage = 'pretrained'
        return out.eval()

    @classmethod
    def pretrain(
        cls,
        graphs: Iterable[Any],
        *,
        steps: int = 2000,
        seed: int = 0,
        progress: bool = True,
        **options: Any,
    ) -> 'G2GTransform':
        r"""Like :meth:`pretrained`, with weights that are trained from scratch on
        your graphs and on corruptions of them.

        Args:
            graphs (list or Dataset): Graphs of at least 100 nodes, with node
                labels :obj:`y`, all of which are used. Their features and classes
                may differ. Each takes about 100 MB for 2,000 nodes.
            steps (int): The outer steps. (default: :obj:`2000`)
            seed (int): Fixes the result. (default: :obj:`0`)
            progress (bool): Shows a progress bar on a terminal.
            **options: Arguments of :class:`G2GTransform`.
        """
        out = cls.pretrained(**options)
        pretrain(out.model, graphs, steps, seed, progress)
        return out.eval()

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build a transform like this one."""
        return self._serializer.get_config(self.model)

    @property
    def scorer(self) -> nn.Module:
        """The module that gives each pair its logit."""
        return self.model.scorer

    @property
    def top_k(self) -> int | Literal['auto'] | None:
        """How many pairs are retained. It may be changed after a fit."""
        return self.model.options.top_k

    @top_k.setter
    def top_k(self, value: int | Literal['auto'] | None) -> None:
        self.model.set_top_k(_resolve_top_k(value, self.model.options.retain))

    @property
    def keeps_given(self) -> Tensor:
        """Whether the given graph won the fit, so that the transform returns it."""
        return self.model.keeps_given

    @property
    def is_trained(self) -> bool:
        """Whether it is pre-trained, or a fit or a user's own loop has set it."""
        return self.model.metadata.stage != 'untrained'

    def forward(self, data: Any) -> Any:
        r"""Returns a shallow copy of :obj:`data`, a graph or a batch, with the
        learned :obj:`edge_index` :obj:`[2, E]` and :obj:`edge_weight`
        :obj:`[E]`. It reads no label, and passes its own output through.
        """
        check_data(data)
        if is_transform_disabled.get():
            return data
        mark = self.model.compute_fingerprint() if self.is_trained else None
        if mark is not None and is_marked(data, mark):
            return data.__copy__()
        check_untransformed(data)
        if (
            self.model.metadata.readout
            and self.model.metadata.readout.level == 'graph'
            and 'y' in data.stores[0]
        ):
            # The labels of a graph may by chance be as many as its edges.
            labels = (data := data.__copy__()).stores[0].pop('y')
            (out := self.forward(data)).stores[0].y = labels
            return out
        model, listed = self.model, normalize_edge_format(data)
        outputs_by_store = None
        if mark is None or (model.schema is None and listed.num_nodes < MIN_NODES):
            check_edges(listed)
        else:
            key = self._cache.compute_key(model, listed, mark)
            if (stored := self._cache.get(key)) is None:
                with self._disable_autocast(), torch.no_grad():
                    edges = predict_edges(model, listed, graph := model.read(listed))
                    if edges is not None:
                        outputs_by_store = build_output_edges(
                            listed, graph, edges, loops=model.metadata.is_relative
                        )
                    stored = self._cache.put_output(key, outputs_by_store)
            (outputs_by_store,) = stored
        return build_output_data(
            data,
            listed,
            outputs_by_store,
            mark,
            model.strength.dtype,
            model.metadata.is_relative,
            model.metadata.weight_attributes,
        )

    def learned_edges(self, data: Any) -> tuple[Any, Any]:
        r"""Returns the retained :obj:`edge_index` :obj:`[2, E]` and
        :obj:`edge_weight` :obj:`[E]`, with gradients, for a training loop of
        your own; for a :obj:`HeteroData`, two dictionaries. Before any fit, the
        first call fits the feature space, and the label predictors on
        :obj:`data.train_mask`. The candidates of the same data are reused.
        """
        check_untransformed(data)
        return compute_learned_edges(
            self.model, self._cache, normalize_edge_format(data)
        )

    def scored_pairs(self, data: Any) -> ScoredPairs | dict[Any, ScoredPairs]:
        r"""Returns all candidate pairs of the raw :obj:`data` with their learned
        weights, whether or not they are retained. A graph with types of edge gives
        a dictionary by type.
        """
        return self._build_report(report.build_scored_pairs, data)

    def audit(self, data: Any) -> Audit | dict[Any, Audit]:
        r"""Returns the observed pairs of the raw :obj:`data`, most suspicious
        first. After a fit, it also uses the labels that the transform predicts. A
        graph with types of edge gives a dictionary by type.
        """
        return self._build_report(report.build_audit, data)

    def build_index(self, data: Any) -> NodeIndex:
        r"""Precomputes what :meth:`NodeIndex.connect_nodes` needs to attach new nodes
        to the raw :obj:`data`, one graph with features and without types.
        """
        self._check_trained(data)
        with self._disable_autocast(), torch.inference_mode(False):
            return build_node_index(self.model, normalize_edge_format(data))

    def save(self, path: PathLike) -> None:
        r"""Writes configuration and state to one file, atomically. Among
        several processes, only rank 0 writes.
        """
        if is_rank_zero():
            config, state = self._serializer.serialize(self.model), self.state_dict()
            write_file(
                path, _FILE_KIND, {'config': config, 'state': move_state_to_cpu(state)}
            )

    @classmethod
    def load(
        cls, path: PathLike, *, scorer: nn.Module | None = None, candidates: Any = None
    ) -> 'G2GTransform':
        r"""Reads a saved transform onto the CPU. Runs no pickled code, so parts of
        your own are passed again: a :obj:`scorer` to fill, and the
        :obj:`candidates` functions.
        """
        functions = [
            p for p in _as_list(candidates or []) if not isinstance(p, Proposal)
        ]
        out = cls.__new__(cls)
        out._restore(read_file(path, _FILE_KIND), scorer, functions)
        return out.eval()

    def get_initial_scorer_state(self) -> dict[str, Any]:
        """The state from which a fit starts a user-defined scorer."""
        return self._initial_scorer.get_state(self.scorer)

    def load_fitted_state(self, state: FittedState) -> None:
        """The only way in which a fit changes its transform."""
        model = self.model
        with torch.inference_mode(model.strength.is_inference()):
            model.load_state_dict(move_state_to_cpu(state.model))
        if not isinstance(self.scorer, PairScorer):
            self._initial_scorer.record(state.initial_scorer, self.scorer)
        fingerprint = model.compute_fingerprint()
        for data, output in state.outputs:
            key = self._cache.compute_key(model, data, fingerprint)
            self._cache.put_output(
                key, [edges.to(model.strength.device) for edges in output]
            )
        self.eval()

    def _restore(
        self,
        saved: dict[str, Any],
        scorer: nn.Module | None,
        functions: Sequence[Callable],
    ) -> dict[str, Any]:
        saved = migrations.migrate_saved_transform(saved)
        config = ConfigSerializer.deserialize(saved['config'], scorer, functions)
        with fork_rng(torch.device('cpu')), torch.device('cpu'):
            type(self).__init__(self, **config)
        self.to(saved['like']).load_state_dict(saved['state'])
        return saved

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, *args: Any
    ) -> None:
        entries = {
            k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)
        }
        if migrations.is_legacy_state(entries):
            migrations.load_legacy_state(self.model, entries, self.config)
            for key in entries:
                del state[prefix + key]
            state.update(self.model.state_dict(prefix=f'{prefix}model.'))
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache = OutputCache()  # Its tensors would stay on the old device.
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A loader's worker cannot be sent a tensor that no module holds.
        return {
            'format': FORMAT_VERSION,
            'config': self._serializer.serialize(self.model),
            'state': {
                name: value.tolist() if name.endswith(_DERIVED_ENTRIES) else value
                for name, value in self.state_dict().items()
            },
            'parts': self._serializer.get_user_parts(self.model),
            'training': self.training,
            'frozen': [
                name for name, p in self.named_parameters() if not p.requires_grad
            ],
            'start': vars(self._initial_scorer),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved.get('format', 0) > FORMAT_VERSION:
            raise ValueError(
                'The pickle is from a newer version. Upgrade torch_geometric_g2g'
            )
        saved = self._restore(saved, *saved.get('parts', (None, ())))
        vars(self._initial_scorer).update(saved.get('start', {}))
        self.train(saved['training'])
        for name, p in self.named_parameters():
            if p.requires_grad == (name in saved['frozen']):
                p.requires_grad_(not p.requires_grad)

    def _check_trained(self, data: Any) -> None:
        check_untransformed(data)
        if not self.is_trained:
            raise RuntimeError(
                'The transform has learned no weights yet. Train it with '
                'BilevelTrainer.fit, or use G2GTransform.pretrained()'
            )

    def _build_report(self, make: Callable[..., Any], data: Any) -> Any:
        self._check_trained(data)
        data = normalize_edge_format(data)
        with self._disable_autocast(), torch.no_grad():
            return make(self.model, data, self.model.read(data), get_device(data))

    def _disable_autocast(self) -> torch.autocast:
        return torch.autocast(self.model.strength.device.type, enabled=False)

    def __repr__(self) -> str:
        # `pre_transform` tells transforms apart by this text.
        state = (
            f'{self.model.compute_fingerprint():016x}'
            if self.is_trained
            else 'untrained'
        )
        return f'{type(self).__name__}(top_k={self.top_k}, state={state})'


def _resolve_top_k(top_k: Any, retain: str) -> Any:
    if top_k == 'auto':
        return top_k if retain == 'weight' else 10
    check_counts(1, top_k=top_k)
    return top_k and int(top_k)


def _as_list(candidates: Any) -> list[Any]:
    found = list(candidates) if isinstance(candidates, Sequence) else [candidates]
    for part in found:
        if not (callable(part) or isinstance(part, Proposal)):
            raise TypeError(
                f"'candidates' holds a {type(part).__name__}. Pass a function from "
                'data to an edge_index'
            )
    return found
