"""Opens what earlier releases stored. No other module knows their formats.

- Format 1 (release 0.1.0) has a ``PairScorer`` on ``Similarities`` or
  ``ObservedWeight``, whose weights replace the given ones.
- Format 2 has its metadata in the state entry ``layout``, and an ``Evidence`` without
  ``full_width``.
- Format 3 (release 0.2.0) adds same-class edges. Its default fit trains on half of
  ``val_mask``, and it is not canonical (see ``Metadata``).
- Format 4 lacks ``Metadata.revision``.
- A checkpoint of format 5 may lack ``burn_in``.
"""

import math
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bilevel.result import FitResult, Score, Step
from ..data.schema import Schema
from ..learners.laplacian import LaplacianRegInner
from ..parts import pair_features, registry
from ..parts.correlations import Correlations
from ..parts.feature_space import FeatureSpace
from ..parts.label_predictors import LabelPredictors
from ..parts.learned_metric import LearnedMetric
from ..parts.metadata import decode_json, encode_json
from ..parts.model import G2GModel
from ..parts.node_embeddings import EmbeddingSettings
from ..utils.cache import SizeLimitedCache
from ..utils.digest import compute_digest
from ..utils.module_state import InitialState, clone_state, compute_state_digest
from ..weighting.errors import UnsupportedModelError

_MOVED = {
    'space.': 'spaces.0.',
    'proposer.': 'sampler.',
    'scorer.input.': 'scorer.encoder.input.',
    'scorer.embedding.': 'scorer.encoder.output.',
    'scorer.hidden.': 'scorer.regressor.hidden.',
    'scorer.output.': 'scorer.regressor.output.',
    'scorer.agreement.': 'scorer.features.predictors.',
    'scorer.mean': 'scorer.features.mean',
    'scorer.std': 'scorer.features.std',
}
_KEYWORDS = (
    'in_channels',
    'hidden_channels',
    'embedding_channels',
    'num_samples',
    'num_neighbors',
    'complete',
    'top_k',
    'retain',
    'pair_features',
)


_FORMAT_3_OPTIONS = (
    'in_channels',
    'num_neighbors',
    'top_k',
    'retain',
    'directed',
    'shared',
)


def _migrate_format_1_tensors(old: Mapping[str, Tensor]) -> dict[str, Tensor]:
    has_features, like = len(old['scorer.mean']) > 1, old['strength']
    state = {}
    for key, value in old.items():
        start = next((start for start in _MOVED if key.startswith(start)), '')
        state[_MOVED.get(start, '') + key.removeprefix(start)] = value
    if not has_features:
        state = {k: v for k, v in state.items() if not k.startswith('scorer.features.')}
    elif not old['scorer.agreement.weight'].any():
        state['scorer.features.predictors.weight'] = old['scorer.agreement.weight'][:0]
    infinite = torch.full_like(old['space.scale'], math.inf)
    return state | {
        'spaces.0.bounds': torch.stack([-infinite, infinite]),
        'sampler.carried': F.pad(old['proposer.carried'], (0, 0, 0, 1)),
        'scorer.encoder.gain': like.new_tensor(0.03 if has_features else 1.0),
        'scorer.regressor.relations': like.new_zeros(
            len(old['scorer.hidden.bias']) + 1, 0
        ),
        'scorer.free': like.new_zeros(0),
        'shared.size': old['proposer.seed'] * 0,
        'shared.keys': old['proposer.fitted_graphs'][:0],
        'shared.observed': like.new_zeros(0),
        'shared.weight': like.new_zeros(0),
        'shared.kept': like.new_zeros(0, dtype=torch.bool),
    }


def _compute_format_1_fingerprint(
    old: Mapping[str, Tensor], config: Mapping[str, Any]
) -> int:
    layers = ('scorer.input.', 'scorer.embedding.', 'scorer.hidden.', 'scorer.output.')
    ordered = sorted(old.items(), key=lambda item: not item[0].startswith(layers))
    values = [v.float() if v.is_floating_point() else v for _, v in ordered]
    return compute_digest({key: config[key] for key in _KEYWORDS}, values)


def _migrate_format_1_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    old = _PickledModule()
    vars(old).update(attributes)
    scorer, proposer = (
        vars(old)['_modules']['scorer'],
        vars(vars(old)['_modules']['proposer']),
    )
    sizes = scorer.hidden.out_features, scorer.embedding.out_features
    values = {**attributes, **proposer, **vars(scorer)}
    values.update(hidden_channels=sizes[0], embedding_channels=sizes[1])
    frozen = {name: p for name, p in old.named_parameters() if not p.requires_grad}
    return {
        'config': {key: values[key] for key in _KEYWORDS},
        'state': old.state_dict(),
        'training': old.training,
        'frozen': [
            f'model.{_MOVED[name.rsplit(".", 1)[0] + "."]}{name.rsplit(".", 1)[1]}'
            for name in frozen
        ],
    }


def _build_format_1_layout(
    old: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Any]:
    width, has_features = len(old['space.scale']), len(old['scorer.mean']) > 1
    retain = 'node' if config['retain'] == 'weight' else config['retain']
    schema = {'node_types': [[None, width]], 'families': [[None, None, False]]}
    return {
        'features': ['Similarities' if has_features else 'ObservedWeight', {}],
        'stage': 'fitted' if width else 'untrained',
        'schema': schema if width else None,
        'relative': False,
        'readout': None,
        'retain': retain,
        'old_mark': _compute_format_1_fingerprint(old, {**config, 'retain': retain}),
    }


def _migrate_tensors(old: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the tensors of a ``G2GModel`` from format 2 or 3."""
    state, empty = dict(old), old['strength'].new_zeros(0)
    state['same_class.logit'] = state.pop('peers.logit', empty)
    state['shared.budget'] = old['shared.keys'][:0]
    state |= {f'metric.{name}': empty for name in LearnedMetric().state_dict()}
    for key in old:
        if key.startswith('spaces.') and key.endswith('.scale'):
            state[key.removesuffix('scale') + 'origin'] = empty
    return state


def _migrate_features(features: list[Any] | None) -> list[Any] | None:
    is_format_2 = features == ['Evidence', {}]
    return ['Evidence', {'full_width': False}] if is_format_2 else features


def _compute_format_3_fingerprint(model: G2GModel, layout: dict[str, Any]) -> int:
    """Also serves format 2. It hashes the ``repr`` of the layout and the options."""
    if schema := model.schema:
        layout = layout | {
            'schema': {
                'node_types': schema.node_types,
                'families': schema.relation_groups,
            }
        }
    options = ', '.join(f'{k}={getattr(model.options, k)!r}' for k in _FORMAT_3_OPTIONS)
    proposals = list(map(registry.serialize_part, model.proposals))
    description = f'[{layout!r}, Options({options}), {proposals!r}]'
    return compute_digest(description, compute_state_digest(model))


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Before format 4, the default ``top_k`` was 10."""
    return {**config, 'top_k': 10 if config['top_k'] == 'auto' else config['top_k']}


def is_legacy_state(state: Mapping[str, Any]) -> bool:
    """Whether a transform's ``state_dict`` is from before format 4."""
    return 'layout' in state or 'proposer.seed' in state


def load_legacy_state(
    model: G2GModel, old: Mapping[str, Any], config: Mapping[str, Any]
) -> None:
    """``config`` is that of the transform that holds ``model``."""
    config = migrate_config(config)
    if 'layout' in old:
        layout = decode_json(old['layout'])
        tensors = {k.removeprefix('model.'): v for k, v in old.items() if k != 'layout'}
    else:
        layout, tensors = (
            _build_format_1_layout(old, config),
            _migrate_format_1_tensors(old),
        )
        if layout['schema'] is None:
            tensors = {k: v for k, v in tensors.items() if not k.startswith('spaces.')}
    schema = layout['schema']
    metadata = {
        'features': _migrate_features(layout['features']),
        'schema': schema and vars(Schema(schema['node_types'], schema['families'])),
        'is_relative': layout['relative'],
        'is_scale_free': layout.get('scale free', False),
        'is_canonical': False,
        'top_k': config['top_k'],
        **{key: layout[key] for key in ('stage', 'readout', 'retain')},
    }
    model.load_state_dict(
        _migrate_tensors(tensors) | {'_extra_state': encode_json(metadata)}
    )
    fingerprint = layout.get('old_mark') or _compute_format_3_fingerprint(model, layout)
    model.metadata.fingerprint_alias = model.compute_fingerprint(), fingerprint


def migrate_saved_transform(saved: dict[str, Any]) -> dict[str, Any]:
    """Converts the content of a file or a pickle, apart from its ``state``."""
    if 'config' not in saved:
        saved = _migrate_format_1_pickle(saved)
    config, state = dict(saved['config']), saved['state']
    if 'scorer' in config:
        config['scorer'] = _migrate_features(config['scorer'])
    return saved | {
        'config': config,
        'like': state.get('model.strength', state.get('strength')),
    }


def migrate_trainer_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, only its settings identify a trainer from ``paper.trainer``."""
    if 'regularizer' in state:
        return state
    is_paper = not (state['reshuffle'] or state['warm_start'] or state['fallback'])
    return {
        '_start': InitialState(),
        **state,
        'regularizer': None,
        '_splits_validation': is_paper,
    }


def migrate_checkpoint_header(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint finishes the fit that wrote it, with that fit's defaults."""
    if saved.get('default_outer_steps') == {}:  # Format 4.
        saved = saved | {'default_outer_steps': {'node': 16, 'link': 20, 'graph': 100}}
    return (
        saved
        and {
            'is_canonical': False,
            'revision': 0,
            'splits_validation': True,
            'default_outer_steps': {'node': 30, 'link': 20, 'graph': 100},
            'burn_in': {'node': 40, 'link': 60, 'graph': 8},
        }
        | saved
    )


def migrate_checkpoint(
    saved: dict[str, Any], model: G2GModel, config: Mapping[str, Any], stages: list[int]
) -> dict[str, Any]:
    """Loads an old checkpoint's transform into ``model``, and returns the current form.

    A run of format 1 continues from its best transform, without an optimiser state, in
    the stage that its number of steps has reached. ``stages`` holds their lengths.
    """
    if 'loop' in saved:
        old = saved['loop']['progress']
        transform = old['best'].get('transform', saved['loop']['transform'])
        ends = [sum(stages[: n + 1]) for n in range(len(stages))]
        stage = sum(end <= len(old['history']) for end in ends)
        progress = {
            'history': tuple(old['history']),
            'stage': stage,
            'stage_start': ends[stage - 1] if stage else 0,
            'best_step': old['best_step'],
            'best': _migrate_format_1_tensors(transform),
        }
        saved = {'transform': transform, 'progress': progress}
    if 'transform' not in saved:
        return saved
    metadata, best = model.metadata, saved['progress']['best']
    load_legacy_state(model, saved['transform'], config)
    metadata.schema, model.metadata = model.schema, metadata
    progress = saved['progress'] | {'best': best and _migrate_tensors(best)}
    return saved | {'g2g_model': clone_state(model), 'progress': progress}


def matches_features(saved: dict[str, Any], model: G2GModel) -> bool:
    """A checkpoint of format 1 has a fingerprint that can no longer be computed, so
    only the scale of the features identifies its data.
    """
    if 'optimizer' in saved:
        return True
    new = model.spaces[0].get_buffer('scale')
    old = saved['g2g_model']['spaces.0.scale']
    return old.shape == new.shape and bool(old.isclose(new, 1e-3).float().mean() >= 0.5)


class _PickledModule(nn.Module):
    """The placeholder for any module of a format 1 pickle."""


_MOVED_CLASSES: dict[str, dict[str, Any]] = {
    **{package: {} for package in ('core', 'graph', 'inner', 'training')},
    'core.memo': {'Memo': SizeLimitedCache},
    'core.state': {'StartingPoint': InitialState},
    'graph.agreement': {'Agreement': _PickledModule},
    'graph.memo': {'Memo': dict},
    'graph.proposal': {'Proposer': _PickledModule},
    'graph.scorer': {'Scorer': _PickledModule, '_InputLayer': _PickledModule},
    'graph.space': {'FeatureSpace': _PickledModule},
    'inner.laplacian': {'LaplacianRegInner': LaplacianRegInner},
    'parts.agreement': {'LabelPredictors': LabelPredictors},
    'parts.features': {
        name: getattr(pair_features, name)
        for name in ('ObservedWeight', 'PairFeatures', 'Similarities')
    },
    'parts.series': {'Correlations': Correlations},
    'parts.space': {'FeatureSpace': FeatureSpace},
    'parts.views': {'ViewSettings': EmbeddingSettings},
    'training.result': {'FitResult': FitResult, 'Score': Score, 'Step': Step},
    'weighting.refusal': {'UnsupportedModelError': UnsupportedModelError},
}


def register_old_classes() -> None:
    """Makes pickles find their classes at the paths that they name."""
    for path, classes in _MOVED_CLASSES.items():
        name = f'torch_geometric_g2g.{path}'
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(classes)
