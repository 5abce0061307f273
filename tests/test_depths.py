"""Sequencing depth: its estimate, and the log1p recipe."""

import cells
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import multistudy as ms
from multistudy.data import saved
from multistudy.data.census import Shard
from multistudy.data.depths import estimate_depths
from multistudy.data.sequencing import with_estimated_depths
from multistudy.diagnostics.factor.regression import Block, refitted

FRAME, TRUTH = cells.counts(0, rows=36, variables=300, level=4.0)
VARIABLES = list(FRAME.filter(like="x"))


def logged(frame, **keywords):
    return ms.Studies(frame, "study", "case", transform="log1p", **keywords)


@pytest.mark.parametrize("level, tolerance", [(4.0, 0.03), (-2.0, 0.12)])
def test_depths_are_found_among_many_zeros_and_missing_cells(level, tolerance):
    frame, truth = cells.counts(1, rows=90, variables=1000, level=level)
    x = frame.filter(like="x").to_numpy(float, copy=True)
    x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    error = np.log(estimate_depths(x, np.nanmean(x, 0)) / truth["depth"])
    assert error.std() < tolerance
    assert abs(np.polyfit(np.log(truth["depth"]), error, 1)[0]) < 0.03


@given(st.integers(0, 1000), st.floats(0.1, 10), st.floats(4, 1000))
def test_a_fifth_of_the_variables_can_rise_and_hardly_move_the_depth(seed, depth, rise):
    rng = np.random.default_rng(seed)
    profile = rng.lognormal(5, 1, 500)
    x = rng.poisson(depth * profile * np.where(np.arange(500) < 100, rise, 1), (1, 500)).astype(float)
    assert estimate_depths(x, profile)[0] == pytest.approx(depth, rel=0.1)


def test_an_empty_library_has_a_small_depth_and_a_row_with_no_data_the_usual_one():
    none, unknown = estimate_depths(np.array([[0.0] * 20, [np.nan] * 20]), np.full(20, 30.0))
    assert 0 < none < 0.01 and unknown == 1


def test_only_wide_tables_of_whole_numbers_get_depths_unasked():
    assert with_estimated_depths(logged(FRAME), 50, Shard()).offset is not None
    fractions = FRAME.assign(x0=FRAME["x0"] + 0.5)
    for data in logged(FRAME, library_size=False), logged(FRAME.iloc[:, :40]), logged(fractions):
        assert with_estimated_depths(data, 50, Shard()) is data


@pytest.mark.parametrize("column", [None, "reads"])
def test_new_rows_and_saved_tables_get_the_training_rows_depths(column):
    frame = FRAME.assign(reads=1e6 * TRUTH["depth"]) if column else FRAME
    original = logged(frame, library_size=column)
    data = with_estimated_depths(original, 50, Shard())
    np.testing.assert_allclose(data.x, np.log1p(FRAME[VARIABLES].div(np.exp(data.offset), axis=0)))
    np.testing.assert_allclose(data.to_frame()[frame.columns].astype(float), frame)
    loaded = saved.from_groups(saved.to_groups(data), data.x)
    for new in data.like(frame[:1]), data.like(original), loaded.like(frame), loaded.like(original):
        np.testing.assert_allclose(new.x, data.x[: len(new.x)], atol=1e-9)


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"library_size": True}, "takes a column"),
        ({"library_size": "case"}, "not a positive library size"),
        ({"library_size": "x0", "transform": "log"}, "is for counts"),
        ({"library_size": "x0"}, "transform='log1p'"),
    ],
)
def test_library_sizes_that_make_no_sense_are_refused(keywords, message):
    with pytest.raises(ms.DataError, match=message):
        ms.fit(ms.FactorRegression(), ms.Studies(FRAME.assign(x0=FRAME["x0"] + 1), "study", **keywords))


@pytest.mark.ci
def test_log1p_takes_no_depth_for_an_effect_unless_told_to():
    null = TRUTH["effects"] == 0
    fit = ms.fit(ms.FactorRegression(), logged(FRAME))
    assert (fit.effects()["q_value"][null] < 0.05).sum() <= 3 and "Depths" in fit.summary()
    assert np.median(abs(fit.fitted().to_numpy() / TRUTH["mean"] - 1)) < 0.2
    assert abs(np.corrcoef(np.log1p(fit.corrected()).mean(axis=1), np.log(TRUTH["depth"]))[0, 1]) < 0.5
    pd.testing.assert_frame_equal(fit.corrected(FRAME[:3]), fit.corrected()[:3])

    # The density is that of the counts, so it differs from the scaled counts' by the Jacobian alone.
    scaled = FRAME.assign(**FRAME[VARIABLES].div(np.exp(fit.data.offset), axis=0))
    by_hand = ms.fit(fit.model, logged(scaled)).log_density() - 300 * fit.data.offset
    np.testing.assert_allclose(fit.log_density(), by_hand, rtol=1e-3)
    assert (ms.fit(fit.model, logged(FRAME, library_size=False)).effects()["q_value"][null] < 0.05).sum() > 100


def test_refitted_effects_are_those_of_weighted_least_squares():
    rng = np.random.default_rng(1)
    study, v, weight = np.arange(60) % 2, rng.normal(size=(60, 2)), rng.uniform(0.2, 1.5, 60)
    residuals = np.where(rng.random((60, 3)) < 0.1, np.nan, rng.normal(size=(60, 3)))
    variance, gains = rng.uniform(0.5, 2, (2, 2, 3))
    blocks = [Block(s, residuals[study == s], v[study == s], weight[study == s]) for s in range(2)]
    found = refitted(blocks, variance, gains, 2)
    for j, seen in enumerate(~np.isnan(residuals.T)):
        root = np.sqrt(weight / variance[study, j])
        design = np.c_[v * gains[study, j, None], np.eye(2)[study]] * root[:, None]
        np.testing.assert_allclose(found[j], np.linalg.lstsq(design[seen], (root * residuals[:, j])[seen])[0][:2])


@pytest.mark.long
def test_log1p_of_sparse_counts_holds_its_error_rate_when_cases_have_half_the_depth():
    frame, truth = cells.counts(0, rows=600, variables=500, level=-1.0)
    found = ms.fit(ms.FactorRegression(), logged(frame)).effects()["q_value"] < 0.05
    assert found.sum() > 20 and (truth["effects"][found] == 0).mean() < 0.15
