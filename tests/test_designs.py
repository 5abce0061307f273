"""Terms to keep and to remove, reference batches, and batches that a fit never saw."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workloads import bands, lopsided, studies

import multistudy as ms

RNG = np.random.default_rng(0)
WORK = bands(RNG, 230, 100, batches=2)
VARIABLES = [f"x{j}" for j in range(100)]
TRAIN, CLEAN = WORK.frame[:200], WORK.frame[200:]


@cache
def fitted(**options):
    return ms.fit(ms.FactorRegression(), ms.Studies(TRAIN, "study", "v0", **options))


def test_an_unseen_batch_loses_its_shift_and_its_extra_noise():
    rng, result = np.random.default_rng(1), fitted()
    shift = rng.normal(0, 4, 100)
    new = CLEAN.assign(study="new")
    new[VARIABLES] = WORK.mean[200:] - 2 * (WORK.study[200:, None] == 0) + shift + rng.normal(0, 2, (30, 100))
    corrected = result.corrected(new)
    assert list(corrected.index) == list(new.index)
    expected = result.means @ result.data.sizes / 200 + result.coefficients["v0"] * (
        new["v0"].mean() - TRAIN["v0"].mean()
    )
    assert np.linalg.norm(corrected.mean() - expected) < 0.01 * np.linalg.norm(shift)
    left = corrected - np.outer(new["v0"], result.coefficients["v0"]) - result.scores(new) @ result.loadings.T
    assert left.var().mean() == pytest.approx(result.noise.mean(axis=None), rel=0.25)
    np.testing.assert_allclose(result.fitted(new).mean(), new[VARIABLES].mean(), atol=1e-3)
    assert np.isfinite(result.log_density(new)).all()

    # It changes neither the fit nor the rows beside it, and a further shift changes nothing.
    mixed = pd.concat([TRAIN[:3], new.assign(**new[VARIABLES] + 7), new.assign(study="another")], ignore_index=True)
    np.testing.assert_allclose(
        result.corrected(mixed), pd.concat([result.corrected()[:3], corrected, corrected]), atol=1e-6
    )


@pytest.mark.parametrize("prior", ["mom", pytest.param("flat", marks=pytest.mark.long)])
def test_a_training_study_under_a_new_name_gets_its_own_factors_again(prior):
    work = studies(np.random.default_rng(3), [150, 250], variables=24, shared=2, specific=1, terms=1)
    result = ms.fit(ms.MultiStudyFactors(prior), ms.Studies(work.frame, "study", "v0"))
    own = work.frame[150:]
    renamed = own.assign(study="new")
    assert result.specific_scores(renamed)["new"].corrwith(result.specific_scores()[1]).item() > 0.999
    # A new study's overall scale is not shrunk towards the others', so it is off by about 1 / √(2 × 250).
    assert np.std((result.corrected(renamed) - result.corrected(own)).to_numpy()) < 0.03


@settings(max_examples=6)
@given(seed=st.integers(0, 2**16))
def test_an_unseen_batchs_correction_ignores_order_labels_and_units(seed):
    rng = np.random.default_rng(seed)
    unit, origin = 10 ** rng.uniform(-5, 5, 100), rng.normal(0, 50, 100)

    def changed(frame, labels):
        frame = frame.assign(
            study=frame["study"].map(labels), v0=frame["v0"] * 60, **(frame[VARIABLES] + origin) * unit
        )
        return frame.iloc[rng.permutation(len(frame)), rng.permutation(102)]

    result = ms.fit(ms.FactorRegression(), ms.Studies(changed(TRAIN, {0: "z", 1: "NA"}), "study", "v0"))
    corrected = result.corrected(changed(CLEAN, {0: "007", 1: "007"})).loc[CLEAN.index, VARIABLES]
    np.testing.assert_allclose(corrected / unit - origin, fitted().corrected(CLEAN.assign(study=9)), atol=0.01)


def test_a_variable_that_is_constant_in_a_new_batch_stays_so():
    assert fitted().corrected(CLEAN.assign(study="new", x0=0.0))["x0"].std() < 1e-12


def test_a_reference_batch_is_left_alone_and_the_others_move_to_it():
    result = fitted(reference="1")
    corrected, theirs = result.corrected(), TRAIN["study"] == 1
    np.testing.assert_allclose(corrected[theirs], TRAIN.loc[theirs, VARIABLES])
    left = (corrected - np.outer(TRAIN["v0"], result.coefficients["v0"])).groupby(theirs)
    np.testing.assert_allclose(*left.mean().to_numpy(), atol=1e-3)
    noise = (corrected - result.fitted()).groupby(theirs).var().mean(axis=1)
    assert noise[False] / noise[True] == pytest.approx(1, abs=0.05)
    with pytest.raises(ms.DataError, match="'z' is not among the studies"):
        ms.Studies(TRAIN, "study", reference="z")


def test_plate_and_site_are_removed_and_stage_is_kept():
    rng = np.random.default_rng(0)
    plate, stage = np.arange(400) % 4, rng.integers(2, size=400)
    clean = rng.normal(size=(400, 10)) + 3 * stage[:, None]
    frame = pd.DataFrame(clean + rng.normal(0, 5, (4, 10))[plate])
    frame = frame.assign(site=plate // 2, plate=[f"p{i}" for i in plate], stage=np.where(stage, "late", "early"))
    result = ms.fit(ms.FactorRegression(factors=0), ms.Studies(frame, "site", "stage", remove="plate"))
    assert list(result.coefficients) == ["stage[T.late]", "plate[T.p1]", "plate[T.p2]"]  # site determines the last
    assert (result.corrected() - clean).std().max() < 0.2
    assert "Removed plate" in " ".join(result.summary().split())
    later = frame.assign(site=[0, 7] * 200, plate=plate + 10)
    assert (result.corrected(later) - clean).std().max() < 0.2
    with pytest.raises(ms.DataError, match=r"determine one another.*stage"):
        ms.fit(result.model, ms.Studies(frame.assign(stage=plate % 2), "site", "stage", remove="plate"))
    with pytest.raises(ms.DataError, match="both kept and removed"):
        ms.Studies(frame, "site", "stage", remove=["plate", "stage"])


def test_formulas_give_interactions_and_run_no_code():
    frame = pd.DataFrame({"my age": [1.0, 2, 3, 4], "sex": list("fmfm"), "a+b": [0, 0, 1, 5], "x": 0.0})
    data = ms.Studies(frame, covariates=["`my age` * sex", "a+b"])
    assert list(data.design) == ["my age", "sex[T.m]", "a+b", "my age:sex[T.m]"]
    assert data.like(frame[3:]).design.to_numpy().tolist() == [[4, 1, 5, 4]]
    for formula in "print(sex)", "x ~ sex", "sex +":
        with pytest.raises(ms.DataError, match="A formula may join columns"):
            ms.Studies(frame, covariates=formula)


@pytest.mark.parametrize("method", ["vi", "gibbs"])
def test_noise_in_lopsided_batches_gives_no_factors_and_honest_intervals(method):
    work = lopsided(np.random.default_rng(0), variables=600)
    result = ms.fit(ms.FactorRegression(), ms.Studies(work.frame, "study", "v0"), method, draws=250)
    assert result.loadings.shape[1] == 0
    assert result.intervals("scores").empty
    covered = result.intervals("coefficients").eval("lower < 0 < upper")
    assert abs(covered.mean() - 0.9) < 3.5 * (0.09 / 600) ** 0.5


def test_a_fit_can_start_from_another_and_run_unaccelerated():
    data, cold = fitted().data, fitted()
    warm, plain = (ms.fit(ms.FactorRegression(), data, start=cold, accelerate=fast) for fast in (True, False))
    assert warm.iterations < min(cold.iterations, plain.iterations)
    np.testing.assert_allclose(warm.fitted(), cold.fitted(), atol=0.05)
    assert (np.diff(plain.objective) > 0).all()
    with pytest.raises(ms.DataError, match="same variables"):
        ms.fit(ms.FactorRegression(), ms.Studies(TRAIN, "study", "v0", ignore="x0"), start=cold)


def test_reaching_the_bound_is_said():
    result = ms.fit(ms.FactorRegression(factors=9), ms.Studies(TRAIN, "study", "v0"))
    assert "as many factors as the bound of 9 allows" in result.summary()


@pytest.mark.parametrize("method", ["vi", pytest.param("gibbs", marks=pytest.mark.long)])
def test_a_variable_that_a_study_never_measured(method):
    work = studies(np.random.default_rng(4), [60, 90], variables=12, shared=2, specific=0)
    lacking = work.frame.assign(x0=work.frame["x0"].where(work.study == 0))
    result = ms.fit(ms.FactorRegression(), ms.Studies(lacking, "study"), method)
    np.testing.assert_allclose(result.means.loc["x0"], lacking["x0"].mean(), atol=0.02)
    if method == "gibbs":
        assert result.intervals("means").loc["x0", "mean"].isna().tolist() == [False, True]

    # Later values of it can't be corrected, and their unknown level must not pass for scores.
    later = work.frame.assign(x0=work.frame["x0"] + 5 * work.study)
    np.testing.assert_allclose(result.scores(later), result.scores())
    with pytest.raises(ms.DataError, match="no values of 'x0' for study '1'"):
        result.corrected(later)
