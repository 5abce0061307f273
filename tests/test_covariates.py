"""Covariates: numbered plates, powers, drifts within a study, and those that a study never recorded."""

import numpy as np
import pandas as pd
import pytest

import multistudy as ms
from multistudy.data.io.files import read_like

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(240, 2)), columns=["g0", "g1"]).assign(
    batch=np.repeat(["a", "b", "c"], 80), age=RNG.integers(20, 80, 240), sex=RNG.choice(["f", "m"], 240)
)
AGE = FRAME["age"].to_numpy()
MALE = (FRAME["sex"] == "m").to_numpy()
ROWS = np.arange(240)


def studies(frame=FRAME, covariates=None, **options):
    return ms.Studies(frame, "batch", covariates, ["g0", "g1"], **options)


def residual(data, effect):
    """The largest part of an `effect` that the studies and the design can't express."""
    design = np.c_[np.eye(len(data.studies))[data.study], data.design]
    return abs(effect - design @ np.linalg.lstsq(design, effect)[0]).max()


@pytest.mark.parametrize(
    "plate",
    [ROWS % 2 + 1, ROWS % 3 + 1.0, ROWS // 8 + 1, ROWS % 16 + 1001, 20240101 + ROWS // 30, (ROWS % 4).astype(str)],
    ids=["two", "floats", "nested", "barcodes", "dates", "text"],
)
def test_numbered_plates_are_removed_as_labels(plate, tmp_path):
    FRAME.assign(plate=plate).to_csv(tmp_path / "table.csv", index=False)
    effect = RNG.normal(size=240)[pd.factorize(plate)[0]]
    from_file = ms.read(tmp_path / "table.csv", "batch", variables=["g0", "g1"], remove="plate")
    for data in studies(FRAME.assign(plate=plate), remove="plate"), from_file:
        assert residual(data, effect) < 1e-9
        assert "Read 'plate' as" in data.notes[0]
        np.testing.assert_array_equal(read_like(data, tmp_path / "table.csv").design, data.design)


@pytest.mark.parametrize("order", [ROWS, ROWS % 80, AGE, ROWS % 3 / 2], ids=["overall", "in batches", "age", "halves"])
def test_other_numbers_under_remove_stay_slopes(order):
    np.testing.assert_array_equal(studies(FRAME.assign(order=order), remove="order").design, np.c_[order])


def test_a_few_whole_numbers_can_be_a_slope_and_the_notes_say_so():
    frame = FRAME.assign(dose=ROWS % 3)
    assert list(studies(frame, remove="dose", numeric="dose").design) == ["dose"]
    kept = studies(frame, "dose")
    assert list(kept.design) == ["dose"]
    assert "Read 'dose' as a number, with one slope over its 3 values" in kept.notes[0]


@pytest.mark.parametrize("formula", ["age + age^2", "age+age ** 2", "AGE + I(age^2)", ["age", "`age`^2"]])
def test_a_square_is_fitted(formula):
    data = studies(covariates=formula)
    assert list(data.design) == ["age", "age^2"]
    np.testing.assert_array_equal(data.design, np.c_[AGE, AGE**2])
    assert data.like(FRAME[:1].assign(age=100)).design.to_numpy().tolist() == [[100, 10_000]]


def test_powers_in_interactions_and_of_sums():
    design = studies(covariates="sex*age^3").design
    np.testing.assert_array_equal(design["sex[T.m]:age^3"], MALE * AGE**3)
    assert list(studies(covariates="(age + sex)^2").design) == ["age", "sex[T.m]", "age:sex[T.m]"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [("age*age", r"age\^2"), ("age + age:age", r"age\^2"), ("sex^2", "'sex'"), ("age^0.5", "formula")],
)
def test_a_formula_never_loses_a_term_in_silence(formula, message):
    with pytest.raises(ms.DataError, match=message):
        studies(covariates=formula)


@pytest.mark.parametrize("formula", ["order:batch", "batch:order", "order*batch"])
def test_a_drift_within_each_batch_is_removed(formula):
    frame = FRAME.assign(order=ROWS)
    data = studies(frame, "age", remove=formula)
    assert residual(data, ROWS * np.array([1, -2, 0.5])[data.study]) < 1e-8
    assert data.removed.tolist() == [False, True, True, True]
    np.testing.assert_array_equal(data.like(frame[100:103]).design, data.design[100:103])
    with pytest.raises(ms.DataError, match=r"different in each study, and it never saw 'd'"):
        data.like(frame.assign(batch="d"), new_studies=True)


def test_plates_that_are_numbered_afresh_in_each_batch():
    plate = np.where(ROWS < 80, ROWS % 2, ROWS % 3)
    data = studies(FRAME.assign(plate=plate), remove="plate:batch")
    assert data.design.shape[1] == 1 + 2 + 2
    assert residual(data, RNG.normal(size=(3, 3))[data.study, plate]) < 1e-9


@pytest.mark.parametrize("drop", [False, True])
def test_a_study_that_never_recorded_a_covariate_is_kept(drop):
    known = ROWS < 160
    frame = FRAME.assign(age=FRAME["age"].where(known))
    data = studies(frame, "age*sex", drop_unlabelled=drop)
    age = np.where(known, AGE, AGE[known].mean())
    np.testing.assert_allclose(data.design, np.c_[age, MALE, age * MALE])
    assert "'age' was never recorded in 'c'" in data.notes[0]
    assert data.to_frame()["age"].isna().sum() == 80
    np.testing.assert_array_equal(data.like(frame[-1:].drop(columns="age")).design, data.design[-1:])
    with pytest.raises(ms.DataError, match="'age' is empty in 1 row"):
        data.like(frame[:1].assign(age=np.nan))


def test_a_file_or_a_new_study_without_a_categorical_covariate(tmp_path):
    FRAME[:80].to_csv(tmp_path / "a.csv", index=False)
    FRAME[80:160].drop(columns="sex").to_csv(tmp_path / "b.csv", index=False)
    data = ms.read([tmp_path / "a.csv", tmp_path / "b.csv"], "batch", "sex")
    np.testing.assert_allclose(data.design["sex[T.m]"], np.r_[MALE[:80], [MALE[:80].mean()] * 80])
    FRAME[160:].assign(sex="NA").to_csv(tmp_path / "c.csv", index=False)
    later = read_like(data, tmp_path / "c.csv")
    np.testing.assert_allclose(later.design, MALE[:80].mean())
    assert "'sex' was never recorded in 'c'" in later.notes[0]


def test_a_covariate_under_another_name_is_not_taken_as_unrecorded():
    tables = {"a": FRAME[:80], "b": FRAME[80:].rename(columns={"age": "age_years"})}
    with pytest.raises(ms.DataError, match="no covariate 'age', but has a column 'age_years'"):
        ms.Studies(tables, "batch", ["age", "sex"])


def test_correction_removes_plates_and_drifts_and_keeps_an_unrecorded_covariates_study(tmp_path):
    rng = np.random.default_rng(1)
    study = ROWS // 80
    plate = ROWS % 3 + 1
    nuisance = 3.0 * (plate == 2) + np.array([0.05, -0.05, 0.02])[study] * ROWS + 2 * study
    wanted = 0.002 * (AGE[:, None] - 50.0) ** 2 + rng.normal(0, 0.1, (240, 2))
    frame = FRAME.assign(plate=plate, order=ROWS, age=FRAME["age"].where(study < 2))
    wanted[study == 2] = rng.normal(wanted[study < 2].mean(), 0.1, (80, 2))
    frame[["g0", "g1"]] = wanted + nuisance[:, None]
    fit = ms.fit(ms.FactorRegression(factors=0), studies(frame, "age + age^2", remove="plate + order:batch"))
    np.testing.assert_allclose(fit.coefficients["age^2"], 0.002, rtol=0.05)
    assert (fit.corrected() - wanted).std().max() < 0.1  # what is left is the error in slopes and means
    fit.save(tmp_path / "model.nc", draws=False, rows=False)
    np.testing.assert_allclose(ms.load(tmp_path / "model.nc").corrected(frame[::7]), fit.corrected()[::7])
