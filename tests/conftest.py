import random

import helpers
import pytest
import torch
from helpers import build_graph, fit_quick_trainer
from hypothesis import Phase, settings

settings.register_profile(
    'quick',
    derandomize=True,
    deadline=None,
    max_examples=15,
    database=None,
    phases=[Phase.generate],
)
settings.load_profile('quick')
torch.set_num_threads(1)  # The graphs are tiny, and threads only wait for each other.


def pytest_addoption(parser):
    parser.addoption('--device', default='cpu', help='where the tests fit their models')


def pytest_configure(config):
    helpers.TRAINING_DEVICE = config.getoption('device')


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    random.seed()  # PyG names generated code by it, and reuses code of the same name.


@pytest.fixture
def data():
    return build_graph()


@pytest.fixture
def g2g(data):
    return fit_quick_trainer(data).transform
