"""Checks on tables: each fault gets a `DataError` that names its cause."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import multistudy as ms
from multistudy.data.least_squares import learn_scaling

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(12, 3)), columns=list("abc")).assign(
    id=[f"r{i}" for i in range(12)], batch=["s10", "s2", "NA"] * 4, age=RNG.uniform(20, 70, 12)
)
ROLES = {"study": "batch", "covariates": ["age"], "id": "id"}


def with_cell(column, value):
    frame = FRAME.astype({column: object})
    frame.loc[4, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "roles", "message"),
    [
        (FRAME.to_numpy(), {}, "DataFrame"),
        (FRAME.head(0), {}, "no rows"),
        (FRAME, {"study": "bach"}, "no study column 'bach'. Did you mean 'batch'"),
        (FRAME, {"study": ["batch", "a"]}, "takes one column"),
        (pd.concat({"x": FRAME}, axis=1), {}, "several levels"),
        (FRAME, {"ignore": ["age"]}, "'age' got two"),
        (FRAME, {"ignore": list("abc")}, "No column is left"),
        (FRAME, {"transform": "sqrt"}, "log1p"),
        (FRAME, {"transform": "log1p"}, "negative"),
        (FRAME, {"id": None}, "hold text, not numbers: 'id'"),
        (FRAME.assign(when=pd.Timestamp(2020, 1, 1)), {}, "not numbers: 'when'"),
        (FRAME.assign(age=pd.Timestamp(2020, 1, 1)), {}, "dates"),
        (FRAME.rename(columns={"b": "a"}), {}, "more than once: 'a'"),
        (with_cell("id", "r0"), {}, "more than once: 'r0'"),
        (with_cell("id", None), {}, "'id' is empty"),
        (with_cell("b", "<LOD"), {}, "'<LOD' in row 'r4', column 'b'"),
        (with_cell("b", -np.inf), {}, "infinite.*row 'r4', column 'b'"),
        (with_cell("age", "unknown"), {}, "'unknown' in row 'r4', column 'age'"),
        (with_cell("age", np.nan), {}, "'age' is empty in 1 row: 'r4'.*drop_unlabelled"),
        (with_cell("batch", " "), {}, "'batch' is empty in 1 row: 'r4'.*drop_unlabelled"),
        (with_cell("batch", "S2 "), {}, "'S2 ' and 's2'"),
        (with_cell("batch", "ｓ2."), {}, "differ only in spelling"),
        (with_cell("batch", "alone"), {}, "fewer than two rows.*'alone'"),
        (FRAME.assign(age=FRAME["batch"] == "s2"), {}, "constant within every study: 'age'"),
        (FRAME.assign(months=FRAME["age"] * 12 + 1), {"covariates": ["age", "months"]}, "'age', 'months'"),
        (FRAME.assign(age=list("abcdefghijkl")), {}, "12 categories"),
        (FRAME.assign(a=1, b=2, c=FRAME["age"] * 2), {}, "No variable varies"),
        (FRAME.head(2).assign(batch=1), {}, "too few"),
    ],
)
def test_faults_are_named(frame, roles, message):
    with pytest.raises(ms.DataError, match=message):
        ms.fit(ms.FactorRegression(), ms.Studies(frame, **ROLES | roles))


def test_too_large_a_job_is_refused():
    frame = pd.DataFrame(np.where(np.eye(1600), np.nan, np.arange(1600)[:, None])).assign(study=np.arange(1600) // 2)
    with pytest.raises(ms.DataError, match="800 studies × 1,600 incomplete variables would need about 20 GB"):
        ms.fit(ms.FactorRegression(), ms.Studies(frame, "study"))


def test_roles_and_labels():
    data = ms.Studies(FRAME, study="Batch ", covariates="age", id="id", ignore="c")
    assert list(data.variables) == ["a", "b"]
    assert list(data.studies) == ["NA", "s2", "s10"]
    assert list(data.studies[data.study]) == list(FRAME["batch"])
    assert ms.Studies(FRAME, variables=["c", "a"]).x.tolist() == FRAME[["c", "a"]].to_numpy().tolist()


def test_dropped_rows_are_recorded():
    data = ms.Studies(with_cell("age", None), **ROLES, drop_unlabelled=True)
    assert (list(data.dropped), len(data.x)) == (["r4"], 11)


def test_categories_keep_their_order_without_unused_levels():
    stage = pd.Categorical(["II", "I", "III", "I"] * 3, categories=["II", "IV", "I", "III"])
    frame = FRAME.assign(stage=stage, grade=[1, 3] * 6)
    data = ms.Studies(frame, covariates=["stage", "grade"], categorical="grade", variables="a")
    assert list(data.design.columns) == ["stage[T.I]", "stage[T.III]", "grade[T.3]"]
    assert data.design.head(3).to_numpy().tolist() == [[0, 0, 0], [1, 0, 1], [0, 1, 0]]


def test_listed_categories_are_literal_and_numbers_sort_as_numbers():
    frame = FRAME.assign(gene=["AA", "Aa", "aa"] * 4, dose=[0.5, -1, 0.125] * 4)
    data = ms.Studies(frame, covariates=["gene", "dose"], categorical=["gene", "dose"], variables="a")
    assert list(data.design.columns) == ["gene[T.Aa]", "gene[T.aa]", "dose[T.0.125]", "dose[T.0.5]"]
    assert data.like(frame.iloc[[1]]).design.to_numpy().tolist() == [[1, 0, 0, 0]]


def test_new_rows_may_respell_labels_and_the_id_column():
    data = ms.Studies(FRAME.assign(batch=[1, 2, 10] * 4), **ROLES)
    new = data.like(FRAME.assign(batch=[10.0, 2.0, 1.0] * 4).rename(columns={"id": "ID"}))
    assert (list(new.study[:3]), list(new.index)) == ([2, 1, 0], list(FRAME["id"]))


def test_nullable_boolean_and_text_columns_are_numbers():
    frame = pd.DataFrame(
        {"a": pd.array([1, None], "Int64"), "b": [True, None], "c": [" 2.5", "n/a"], "d": [False, True]}
    )
    np.testing.assert_array_equal(ms.Studies(frame).x, [[1, 1, 2.5, 0], [np.nan, np.nan, np.nan, 1]])


def test_later_changes_to_the_frame_do_not_reach_the_data():
    frame = FRAME[list("abc")].copy()
    data = ms.Studies(frame)
    frame.iloc[0, 0] = 99.0
    assert data.x[0, 0] == FRAME.at[0, "a"]


@given(seed=st.integers(0, 2**16), gaps=st.sampled_from([0, 0.2]))
def test_scaling_is_least_squares_on_each_variables_observed_rows(seed, gaps):
    rng = np.random.default_rng(seed)
    study, covariates = np.arange(60) % 3, rng.normal(5, 2, (60, 2))
    x = np.where(rng.random((60, 4)) < gaps, np.nan, rng.normal(size=(60, 4)) + covariates @ rng.normal(0, 30, (2, 4)))
    data = ms.Studies(pd.DataFrame(np.c_[x, covariates]).assign(s=study), "s", [4, 5])
    scaling, design = learn_scaling(data), np.c_[np.eye(3)[study], covariates]
    for j, column in enumerate(x.T):
        seen = ~np.isnan(column)
        weights, (squares,), *_ = np.linalg.lstsq(design[seen], column[seen])
        np.testing.assert_allclose(scaling.baseline(data)[:, j], design @ weights, atol=1e-6)
        assert scaling.scale[j] == pytest.approx((squares / (seen.sum() - 5)) ** 0.5, rel=1e-5)


@pytest.mark.ci
@settings(max_examples=8)
@given(seed=st.integers(0, 2**16), gaps=st.sampled_from([0, 0.1, 0.6]), prior=st.sampled_from(["mom", "mgp", "flat"]))
def test_tiny_awkward_tables_give_finite_results(seed, gaps, prior):
    rng = np.random.default_rng(seed)
    x = rng.standard_cauchy((12, 5)) if seed % 2 else rng.integers(3, size=(12, 5)).astype(float)
    x[:, 1] = x[:, 0]
    x[3:][rng.random((9, 5)) < gaps] = np.nan
    x[:, 4] = rng.permutation(12)
    frame = pd.DataFrame(x).assign(study=[0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2])
    result = ms.fit(ms.MultiStudyFactors(prior), ms.Studies(frame, "study"))
    for values in (result.loadings, result.noise, result.fitted(), result.log_density(), result.variance_explained):
        assert np.isfinite(values.to_numpy()).all()
    assert (np.isnan(result.corrected()) == np.isnan(x)).all(axis=None)
