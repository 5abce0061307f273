"""Living in a user's process: beside their JAX code, their workers, and a thousand other fits."""

import os
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import multistudy as ms
from multistudy.data.least_squares import learn_scaling
from multistudy.inference import compiling
from multistudy.inference.sites import BoundProgram

MAPS = Path("/proc/self/maps")


def noise(rows, variables):
    return ms.Studies(pd.DataFrame(np.random.default_rng(0).normal(size=(rows, variables))))


def test_a_fit_under_jit_is_refused_in_words():
    with pytest.raises(RuntimeError, match=r"can't run inside jax\.jit"):
        jax.jit(lambda: ms.fit(ms.FactorRegression(), noise(20, 3)))()


def test_a_fit_in_a_process_forked_after_another_is_refused_in_words(monkeypatch):
    with compiling.float64():
        monkeypatch.setattr(os, "getpid", lambda parent=os.getpid(): parent + 1)  # noqa: B008
    with pytest.raises(RuntimeError, match=r"forked.*spawn"):
        ms.fit(ms.FactorRegression(), noise(20, 3))


def test_only_the_most_recent_shapes_stay_compiled():
    traced = []

    @compiling.compiled("power")
    def raised(x, power):
        traced.append(len(x))
        return x**power

    full = list(range(1, compiling.MOST_COMPILED + 1))
    for size in [*full, 1, len(full) + 1, 1, 2]:
        assert np.asarray(raised(np.full(size, 2.0), 3))[0] == 8
    assert traced == [*full, len(full) + 1, 2]


def test_equal_models_share_their_compiled_programs():
    def compiled_as(model):
        return jax.tree.structure(BoundProgram(model.program, {}))

    assert compiled_as(ms.FactorRegression()) == compiled_as(ms.FactorRegression())
    assert compiled_as(ms.FactorRegression()) != compiled_as(ms.FactorRegression("mgp"))


@pytest.mark.long
@pytest.mark.skipif(not MAPS.exists(), reason="it counts Linux's memory maps")
def test_fits_of_ever_new_shapes_hold_no_more_memory_maps():
    counts = []
    for variables in range(3, 83):
        ms.fit(ms.FactorRegression(factors=0), noise(20, variables))
        counts.append(len(MAPS.read_text().splitlines()))
    assert counts[-1] - counts[59] < (counts[20] - counts[0]) / 10


def subjects(levels, rows_each=3):
    rng = np.random.default_rng(0)
    subject = np.arange(levels).repeat(rows_each)
    x = rng.normal(size=(len(subject), 5)) + 5 * rng.normal(size=(levels, 5))[subject]
    x[0, 0] = np.nan
    return ms.Studies(pd.DataFrame(x).assign(subject=[f"s{i}" for i in subject]), covariates="subject")


def test_many_levels_need_memory_for_rows_times_terms_only():
    data = subjects(300)
    tracemalloc.start()
    scaling = learn_scaling(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * data.design.to_numpy().nbytes
    within = pd.DataFrame(data.x).groupby(np.arange(900) // 3).var().mean()
    np.testing.assert_allclose(scaling.scale**2, within, rtol=0.02)


def test_a_summary_lists_few_of_many_levels():
    summary = " ".join(ms.fit(ms.FactorRegression(factors=0), subjects(40)).summary().split())
    assert "subject[T.s12] and 27 more" in summary


@pytest.mark.parametrize(
    ("form", "unlogged"),
    [
        (lambda counts: np.log1p(1e3 * counts / counts.sum(1, keepdims=True)), False),
        (lambda counts: np.log2(1 + 1e6 * counts / counts.sum(1, keepdims=True)), False),
        (lambda counts: counts, True),
        (lambda counts: 1e6 * counts / counts.sum(1, keepdims=True), True),
        (lambda counts: np.random.default_rng(0).lognormal(-6, 1, counts.shape), True),
    ],
)
def test_logarithms_of_sparse_counts_do_not_look_unlogged(form, unlogged):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(-2.5, 1, 400) * rng.lognormal(0, 0.4, (300, 1)))
    assert learn_scaling(ms.Studies(pd.DataFrame(form(counts)))).looks_unlogged == unlogged
