import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from torch_geometric_g2g.data.metrics import compute_metric


@given(st.integers(0, 10**6), st.integers(2, 40), st.integers(1, 5))
def test_auroc_matches_scikit_learn_with_ties(seed, size, level_count):
    torch.manual_seed(seed)
    y = torch.randint(2, (size, 3)).float()
    y[0], y[1] = 0, 1
    logits = torch.randint(level_count, (size, 3)).float()
    actual = compute_metric('auroc', 'multilabel', logits, y)
    assert actual == pytest.approx(roc_auc_score(y, logits))
