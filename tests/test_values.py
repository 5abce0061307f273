"""Cells that are not what they seem: missing codes, blanks that are answers, counters, and amounts in any units."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import multistudy as ms
from multistudy.data.io.files import read_like


def table(rows=40, columns=6, seed=0):
    values = np.random.default_rng(seed).normal(8, 1, (rows, columns))
    return pd.DataFrame(values, columns=[f"g{j}" for j in range(columns)])


def from_file(frame, tmp_path, *arguments, **options):
    frame.to_csv(tmp_path / "table.csv", index=False)
    return ms.read(tmp_path / "table.csv", *arguments, **options)


@pytest.mark.parametrize("code", [-99, -9, -1, 99, 999, -9999, 9998, -99.9])
@pytest.mark.parametrize("dtype", ["float64", "float32", "str"])
def test_a_repeated_code_is_refused_until_it_is_declared(code, dtype):
    frame = table() + 10
    frame.iloc[[3, 7], 1] = code
    coded = frame.astype(dtype)
    with pytest.raises(ms.DataError, match=rf"2 cells of 'g1' hold {code}.*missing=\[{code}\]"):
        ms.Studies(coded)
    for missing in [code], code, [str(code)], {"G1": [code]}:
        data = ms.Studies(coded, missing=missing)
        np.testing.assert_allclose(data.x, frame.mask(frame == code), rtol=1e-6)
        np.testing.assert_array_equal(data.without_rows().like(coded).x, data.x)
    np.testing.assert_allclose(ms.Studies(coded, missing=[]).x, frame, rtol=1e-6)


def test_a_code_is_found_beside_another_across_a_row_in_new_rows_and_on_disk(tmp_path):
    frame = table()
    frame.iloc[0] = -99
    frame.iloc[1:3, 0] = 999
    with pytest.raises(ms.DataError, match="hold -99 or 999"):
        ms.Studies(table()).like(frame)
    with pytest.raises(ms.DataError, match=r"hold 999.*missing=\[999,-99\]"):
        ms.Studies(frame, missing=[-99])
    frame.to_parquet(tmp_path / "table.parquet")
    with pytest.raises(ms.DataError, match="hold -99 or 999"):
        ms.read(tmp_path / "table.parquet", on_disk=True)
    ((_, x),) = ms.read(tmp_path / "table.parquet", on_disk=True, missing=[-99, 999]).chunks()
    np.testing.assert_array_equal(x, frame.mask(frame.abs() > 50))


def test_codes_in_covariates_and_codes_that_are_words(tmp_path):
    frame = table().assign(age=[999, 999, *range(30, 68)], sex=[0, 1] * 20).astype({"g0": object})
    with pytest.raises(ms.DataError, match="'age' hold 999"):
        ms.Studies(frame, covariates=["age", "sex"])
    frame.loc[5, "g0"] = "<LOD"
    data = from_file(frame, tmp_path, covariates=["age", "sex"], missing=[999, 0, "<lod"], drop_unlabelled=True)
    assert list(data.dropped) == [1, 2]
    assert np.argwhere(np.isnan(data.x)).tolist() == [[3, 0]]


ORDINARY = {
    "sparse counts": lambda rng: rng.poisson(rng.lognormal(1, 2, 2000) * rng.gamma(0.3, 3, (15, 2000))),
    "deep counts with a failed sample": lambda rng: (
        rng.poisson(rng.lognormal(8, 0.5, (30, 20))) * np.c_[[0] + [1] * 29]
    ),
    "amounts that are often none": lambda rng: rng.gamma(2, 30, (200, 20)).round(1) * (rng.random((200, 20)) < 0.7),
    "portions": lambda rng: 250.0 * rng.poisson(2, (200, 20)),
    "oxygen saturation": lambda rng: rng.integers(95, 100, (50, 5)),
    "changes in whole points": lambda rng: rng.normal(rng.normal(0, 5, 40), 5, (25, 40)).round(),
    "a scale through zero": lambda rng: rng.integers(-3, 2, (50, 5)),
}


@pytest.mark.parametrize("kind", ORDINARY)
@given(seed=st.integers(0, 2**16))
def test_ordinary_values_are_not_taken_for_codes(kind, seed):
    x = ORDINARY[kind](np.random.default_rng(seed))
    data = ms.Studies(pd.DataFrame(x), transform="log1p" if x.min() >= 0 else None)
    np.testing.assert_allclose(data.to_frame(), x)


@pytest.mark.parametrize("transform", ["log", "log1p"])
@pytest.mark.parametrize(("level", "spread", "rows"), [(17, 0.7, 60), (15, 2, 12), (6, 0.9, 200), (0, 0.3, 60)])
def test_zeros_far_below_intensities_must_be_declared(transform, level, spread, rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.lognormal(level, spread, (rows, 20)) * (rng.random((rows, 20)) > 0.15))
    with pytest.raises(ms.DataError, match=r"zeros lie far below.*missing=\[0\].*missing=\[\]"):
        ms.Studies(frame, transform=transform)
    np.testing.assert_allclose(ms.Studies(frame, transform=transform, missing=[0]).to_frame(), frame.mask(frame == 0))
    np.testing.assert_allclose(ms.Studies(frame, transform=transform, missing=[]).to_frame(), frame, atol=1e-12)
    np.testing.assert_array_equal(ms.Studies(frame).x, frame)


@given(seed=st.integers(0, 2**16))
def test_under_the_log_transform_units_only_shift_the_values(seed):
    rng = np.random.default_rng(seed)
    grams = rng.gamma(0.5, 2, (50, 4)) * (rng.random((50, 4)) < 0.8)
    units = np.array([1, 1e3, 1e-3, 28.35])
    first, second = (ms.Studies(pd.DataFrame(x), transform="log") for x in (grams, grams * units))
    np.testing.assert_allclose(second.x, first.x + np.log(units), atol=1e-9)
    np.testing.assert_allclose(second.like(pd.DataFrame(grams[:3] * units)).x, second.x[:3])


@pytest.mark.parametrize("name", [None, "log1p", "log"])
def test_a_transform_has_its_inverse_and_its_derivative(name):
    x = np.random.default_rng(0).gamma(0.5, 2, (30, 3)) + 1e-3
    transform = ms.Studies(pd.DataFrame(x), transform=name).transform
    y = transform.forward(x)
    slope = (transform.forward(x + 1e-8) - transform.forward(x - 1e-8)) / 2e-8
    np.testing.assert_allclose(transform.inverse(y), x)
    np.testing.assert_allclose(transform.log_derivative(y), np.log(slope), atol=1e-5)
    assert name is None or (transform.inverse(y - 50) == 0).all()


def test_the_log_transform_is_the_same_on_disk(tmp_path):
    np.exp(table()).to_parquet(tmp_path / "table.parquet", row_group_size=7)
    chunks = ms.read(tmp_path / "table.parquet", transform="log", on_disk=True).chunks()
    np.testing.assert_allclose(np.vstack([x for _, x in chunks]), ms.Studies(np.exp(table()), transform="log").x)


TICKS = pd.DataFrame({"a": [1, None, None, 1], "b": [None, None, 1, 9], "c": ["x", None, "NA", ""]})
TICKED = [[1, 0, 1], [0, 0, 0], [0, 1, np.nan], [1, np.nan, 0]]


@pytest.mark.parametrize("blank", ["", None, np.nan])
def test_a_coding_for_blanks_is_applied(blank, tmp_path):
    options = {"coding": {1: 1, "x": 1, blank: 0}, "missing": [9]}
    data = ms.Studies(TICKS, **options)
    np.testing.assert_array_equal(data.x, TICKED)
    np.testing.assert_array_equal(from_file(TICKS, tmp_path, **options).x, TICKED)
    np.testing.assert_array_equal(read_like(data, tmp_path / "table.csv").x, TICKED)
    np.testing.assert_array_equal(data.like(ms.Studies(TICKS, **options)).x, TICKED)


def test_an_item_that_was_not_asked_is_no_blank_answer():
    options = {"coding": {1: 1, "x": 1, 9: None, "": 0}}
    data = ms.Studies({"asked": TICKS, "not asked": TICKS.drop(columns="a")}, **options)
    np.testing.assert_array_equal(data.x[:, 0], [1, 0, 0, 1, *[np.nan] * 4])
    with pytest.warns(UserWarning, match="lack 1 variable"):
        assert np.isnan(ms.Studies(TICKS, **options).like(TICKS.drop(columns="a")).x[:, 0]).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("X", np.arange(1, 41)),
        ("Unnamed: 0", np.arange(40) * 3),
        ("...1", np.random.default_rng(0).permutation(40)),
        ("SEQN", np.arange(93703, 93743)),
        ("participant", np.tile(np.arange(20), 2)),
        ("__no_feature", np.random.default_rng(0).poisson(1e5, 40)),
        ("N_multimapping", np.random.default_rng(0).poisson(1e5, 40)),
    ],
)
def test_counters_and_tallies_are_left_out_and_named(name, values, tmp_path):
    frame = table().assign(**{name: values}, batch=["a"] * 20 + ["b"] * 20)
    frame.to_parquet(tmp_path / "table.parquet")
    on_disk = ms.read(tmp_path / "table.parquet", "batch", on_disk=True)
    for data in ms.Studies(frame, "batch"), from_file(frame, tmp_path, "batch"), on_disk:
        assert list(data.variables) == list(table().columns)
        assert f"Left out {name!r}" in data.notes[0]
    assert name in ms.Studies(frame, "batch", variables=["g0", name]).variables


def test_ranks_and_sorted_measurements_are_no_counters():
    frame = table().rank().assign(sorted=np.arange(40) ** 2, x=np.arange(40) % 7)
    assert list(ms.Studies(frame).variables) == list(frame.columns)


def test_a_later_cohort_may_lack_a_few_variables():
    data = ms.Studies(table())
    with pytest.warns(UserWarning, match="lack 2 variables of the fit, taken as missing: 'g1', 'g4'"):
        later = data.like(table(seed=1).drop(columns=["g1", "g4"]).iloc[:, ::-1])
    np.testing.assert_array_equal(later.x, table(seed=1).assign(g1=np.nan, g4=np.nan))
    assert "'g1', 'g4'" in later.notes[0]
    with pytest.raises(ms.DataError, match="no training column 'g2'"):
        data.like(table()[["g0", "g1"]])
