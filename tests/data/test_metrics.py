import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score

from ignite_tasks.data.metrics import compute_target_scores


@given(st.integers(0, 1000))
def test_scores_with_ties_equal_those_of_scikit_learn_and_scipy(seed):
    rng = np.random.default_rng(seed)
    outputs, targets = rng.integers(0, 5, (30, 4)).astype(float), rng.random((30, 4)) < 0.3
    targets[0], targets[:, 3] = True, False  # a class without positives is not scored
    expected = average_precision_score(targets[:, :3], outputs[:, :3])
    actual = compute_target_scores(torch.tensor(outputs), torch.tensor(targets))
    assert actual == pytest.approx({"map": expected})
    errors = outputs[:, 0] - outputs[:, 1]
    actual = compute_target_scores(torch.tensor(outputs[:, :1]), torch.tensor(outputs[:, 1:2]))
    assert actual == pytest.approx(
        {
            "mae": np.abs(errors).mean(),
            "rmse": np.sqrt(np.mean(errors**2)),
            "spearman": spearmanr(outputs[:, 0], outputs[:, 1]).statistic,
        }
    )
