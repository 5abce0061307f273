"""The public measures, against dense algebra and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score, matthews_corrcoef

from multistudy import measures

SEEDS = st.integers(0, 2**16)


@given(SEEDS)
def test_rv_and_covariance_error_are_the_dense_ones(seed):
    rng = np.random.default_rng(seed)
    a, b, (u, v) = rng.normal(size=(9, 3)), rng.normal(size=(9, 2)), rng.random((2, 9))
    first, second = a @ a.T, b @ b.T
    assert measures.rv(a, b) == pytest.approx(np.trace(first @ second) / np.linalg.norm(first) / np.linalg.norm(second))
    assert measures.rv(3 * a @ stats.ortho_group.rvs(3, random_state=rng), a) == pytest.approx(1)
    assert measures.rv(a[:, :0], b) == 0
    for relative in False, True:
        dense = measures.frobenius_error(first + np.diag(u), second + np.diag(v), relative)
        assert measures.covariance_error(a, b, u, v, relative) == pytest.approx(dense)
    assert measures.frobenius_error([[3, 0]], [[0, 4]], relative=True) == 1.25


@given(SEEDS)
def test_mcc_and_f1_are_scikit_learns(seed):
    selected, truth = np.random.default_rng(seed).random((2, 40)) < 0.4
    assert measures.mcc(selected, truth * 1.5) == pytest.approx(matthews_corrcoef(truth, selected))
    assert measures.f1(selected, truth) == pytest.approx(f1_score(truth, selected))


def test_support_recovery_matches_factors_first():
    truth = np.array([[1, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    found = np.array([[0, 0, -2], [0, 0, -2], [0, 1, 0], [0, 1, 0], [1, 0, 0]])
    assert measures.support_recovery(found, truth)[["found", "false", "missed"]].tolist() == [4, 1, 1]
    with pytest.raises(ValueError, match="don't match"):
        measures.support_recovery(found[1:], truth)


def test_batch_signal_is_a_partial_r_squared_and_centring_loses_confounded_signal():
    rng = np.random.default_rng(0)
    batch = np.repeat(["a", "b"], 100)
    case = (np.arange(200) % 10 == 0) == (batch == "b")
    clean = rng.normal(size=(200, 50)) + np.outer(case, rng.normal(0, 2, 50))
    table = pd.DataFrame(clean + np.outer(batch == "a", rng.normal(0, 3, 50)))
    z = stats.zscore(table)
    left = [np.linalg.lstsq(np.c_[np.ones(200), case, *extra], z)[1].sum() for extra in ([], [batch == "a"])]
    assert measures.batch_signal(table, batch, np.where(case, "yes", "no")) == pytest.approx(-np.diff(left) / z.size)
    assert measures.retained_signal(table, clean, batch, case) == pytest.approx(1, abs=0.05)
    # The batches differ by 0.8 in their share of cases, so centring them takes 0.8² of the effect.
    centred = table - table.groupby(batch).transform("mean")
    assert measures.retained_signal(table, centred, batch, case) == pytest.approx(0.36, abs=1e-6)
