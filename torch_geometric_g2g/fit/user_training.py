"""Trains a final model with the user's ``train_fn``."""

import copy
from typing import Any

from torch.utils.data import DataLoader
from torch_geometric import loader
from torch_geometric.data import Batch

from ..learners.base import TrainedModel
from ..learners.model import ModelLearner
from ..tasks.base import GraphChoice
from ..transform import FittedState
from ..weighting.edge_weighted import EdgeWeighted
from .inputs import Problem


def build_user_data(problem: Problem, choice: GraphChoice) -> Any:
    """The training data, as the transform returns it if ``choice`` is selected."""
    raw = problem.task.build_training_data()
    transform = copy.deepcopy(problem.settings.transform).to(problem.device)
    transform.load_fitted_state(FittedState(problem.model.state_dict(), {}))
    transform.keeps_given.fill_(choice != 'learned')
    if choice == 'given':
        transform.model.metadata.stage = 'untrained'
    if not isinstance(raw, list):
        return transform(raw)
    graphs = [transform(graph) for graph in raw]
    if isinstance(given := problem.data, DataLoader):
        options = dict(shuffle=True, drop_last=given.drop_last)
        return loader.DataLoader(graphs, given.batch_size or 1, **options)
    return Batch.from_data_list(graphs) if isinstance(given, Batch) else graphs


def run_train_fn(problem: Problem, data: Any) -> TrainedModel:
    learner, settings = problem.learner, problem.settings
    assert isinstance(learner, ModelLearner) and settings.train_fn is not None
    model = learner.clone_initial_model().to(problem.task.data_device)
    if hasattr(data, 'to'):
        data = data.to(problem.task.data_device)
    settings.train_fn(EdgeWeighted(model.train(), settings.forward), data)
    return learner.load_trained_state(model.state_dict())
