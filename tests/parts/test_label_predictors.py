import pytest
import torch
import torch.nn.functional as F

from torch_geometric_g2g.parts.candidates import EmbeddingSample
from torch_geometric_g2g.parts.label_predictors import LabelPredictors, Validation


@pytest.mark.parametrize(
    ('losses', 'ridge'), [([1, 0.99, 2], 1), ([1, 0.9, 2], 3), ([1, 0.9, 0.8], 0.4)]
)
def test_validation_selects_the_ridge_if_it_clearly_wins(losses, ridge):
    z, nodes = F.normalize(torch.randn(200, 8)), torch.arange(40)
    arguments = EmbeddingSample([z]), nodes, F.one_hot((z[nodes, 0] > 0).long()), True
    selected, default = LabelPredictors((1.0,), 1), LabelPredictors((1.0,), 1)
    default.fit(*arguments)
    values = iter(torch.tensor(losses, dtype=torch.float))
    selected.fit(*arguments, Validation(nodes + 40, lambda scores: next(values)))
    assert selected.weight.equal(default.weight) == (ridge == 1)
    norms = ((z[40:80] @ p.weight[0, 1]).norm() for p in (selected, default))
    torch.testing.assert_close(*norms)
