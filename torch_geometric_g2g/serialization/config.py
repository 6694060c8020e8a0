"""Converts the arguments of a transform to and from plain values."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from torch import nn

from ..parts import registry
from ..parts.model import G2GModel
from ..parts.scorer import PairScorer


class ConfigSerializer:
    """``arguments`` are those of the constructor that ``model.options`` lacks."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments

    def get_config(self, model: G2GModel) -> dict[str, Any]:
        return {**self.arguments, **asdict(model.options)}

    def serialize(self, model: G2GModel) -> dict[str, Any]:
        """Has built-in parts by name, and ``None`` for each user-defined one."""
        config, scorer = self.get_config(model), model.scorer
        if 'scorer' in config:
            config['scorer'] = registry.serialize_pair_features(scorer)
            if isinstance(scorer, PairScorer):
                config['hidden_channels'], config['embedding_channels'] = scorer.sizes
        if 'candidates' in config:
            config['candidates'] = list(map(registry.serialize_part, model.proposals))
        return config

    @staticmethod
    def get_user_parts(model: G2GModel) -> tuple[nn.Module | None, list[Any]]:
        """The scorer and candidate functions that :meth:`serialize` leaves out."""
        functions = [p for p in model.proposals if registry.serialize_part(p) is None]
        is_built_in = registry.serialize_pair_features(model.scorer)
        return None if is_built_in else model.scorer, functions

    @staticmethod
    def deserialize(
        config: dict[str, Any], scorer: nn.Module | None, functions: Sequence[Callable]
    ) -> dict[str, Any]:
        """Returns the arguments of the constructor."""
        config, functions = dict(config), list(functions)
        if 'scorer' not in config and scorer is not None:
            raise ValueError(
                "The transform was saved with a built-in scorer. Omit 'scorer'"
            )
        if scorer is not None:
            config['scorer'] = scorer
        elif 'scorer' in config:
            if config['scorer'] is None:
                raise ValueError(
                    'The transform was saved with a scorer of your own, and a file '
                    'holds no code. Pass one to fill: load(path, scorer=MyScorer())'
                )
            sizes = config['hidden_channels'], config['embedding_channels']
            config['scorer'] = registry.build_scorer(config['scorer'], *sizes)
        if (count := config.get('candidates', []).count(None)) != len(functions):
            raise ValueError(
                f'The transform was saved with {count} candidate function(s) of your '
                "own, and a file holds no code. Pass them as 'candidates'"
            )
        if 'candidates' in config:
            config['candidates'] = [
                functions.pop(0) if name is None else registry.build_part(name)
                for name in config['candidates']
            ]
        return config
