"""Learning the numbers of factors, and the accuracy that follows."""

from dataclasses import replace

import numpy as np
import pytest
from measures import against_oracle, covariance_errors, fit, has_true_ranks
from workloads import observe, scattered, simulate, sparse_loadings, studies

import multistudy as ms


def ranks(result):
    return result.loadings.shape[1], [own.shape[1] for own in result.specific_loadings.values()]


@pytest.mark.parametrize("name", ["batch-250", "bands-1000"])
def test_default_is_close_to_the_oracle(name):
    work = simulate(name, 0)
    result = fit(ms.FactorRegression(), work)
    assert has_true_ranks(result, work)
    assert against_oracle(result.fitted().to_numpy(), work) < 1.03


@pytest.mark.long
@pytest.mark.parametrize("name", ["batch-250", "batch-500", "bands-1000", "bands-1500", "scattered-300", "noise-300"])
def test_rank_is_right_at_many_seeds(name):
    works = [simulate(name, seed) for seed in range(50)]
    assert all(has_true_ranks(fit(ms.FactorRegression(), work), work) for work in works)


def test_uneven_noise_and_wild_units():
    work = simulate("scattered-300", 0)
    result = fit(ms.FactorRegression(), work)
    assert has_true_ranks(result, work)
    assert against_oracle(result.fitted().to_numpy(), work, unit_free=True) < 1.1


@pytest.mark.parametrize(
    ("prior", "method"),
    [("mom", "vi"), ("mom", "em"), pytest.param("mgp", "vi", marks=pytest.mark.long), ("flat", "em")],
)
def test_noise_has_no_factors(prior, method):
    work = scattered(np.random.default_rng(0), 120, 40, factors=0)
    result = fit(ms.FactorRegression(prior), work, method)
    assert result.loadings.shape == (40, 0)
    assert result.scores().shape == (120, 0)
    assert np.isfinite(result.log_density()).all()
    assert "No factor" in result.summary()


def test_a_number_is_a_bound_but_exact_under_flat():
    work = scattered(np.random.default_rng(0), 120, 40, factors=3, share=0.4)
    loose, tight = (fit(ms.FactorRegression(factors=bound), work) for bound in (4, 2))
    assert (ranks(loose)[0], ranks(tight)[0]) == (3, 2)
    assert "there may be more" in tight.summary()
    assert "there may be more" not in loose.summary()
    assert ranks(fit(ms.FactorRegression("flat", factors=4), work))[0] == 4
    with pytest.raises(ms.DataError, match="at most 39 factors"):
        fit(ms.FactorRegression("flat", factors=40), work)


def with_owners(owners, seed=0, size=150, variables=60):
    """Each factor belongs to the studies marked in its row of `owners`."""
    rng, owners = np.random.default_rng(seed), np.array(owners)
    loadings = sparse_loadings(rng, (len(owners), variables), 0.4, 0.5, 1)
    study = np.arange(owners.shape[1]).repeat(size)
    noise = rng.uniform(0.2, 1, (owners.shape[1], variables))
    return observe(
        rng, study, np.zeros((len(study), 0)), 0.0, loadings[:0], loadings[:0], noise, owners.T[..., None] * loadings
    )


@pytest.mark.parametrize("prior", ["mgp", *(pytest.param(p, marks=pytest.mark.long) for p in ("mom", "flat"))])
@pytest.mark.parametrize(
    ("owners", "expected"),
    [
        ([[1, 1, 1], [1, 1, 1]], (2, [0, 0, 0])),
        ([[1, 0, 0], [0, 1, 0], [0, 1, 0]], (0, [1, 2, 0])),
        ([[1, 1, 1], [1, 0, 0], [1, 0, 0], [0, 0, 1]], (1, [2, 0, 1])),
        ([[0, 0, 0]], (0, [0, 0, 0])),
    ],
)
def test_each_factor_goes_to_its_owners(prior, owners, expected):
    assert ranks(fit(ms.MultiStudyFactors(prior), with_owners(owners))) == expected


def test_a_factor_that_one_study_lacks_is_not_shared():
    assert ranks(fit(ms.MultiStudyFactors(), with_owners([[1, 1, 1], [1, 1, 0]], size=600))) == (1, [1, 1, 0])


def test_factor_regression_points_to_the_other_model():
    assert "almost lacks" in fit(ms.FactorRegression(), with_owners([[1, 1, 1], [1, 0, 0]])).summary()


def test_one_study_has_only_shared_factors():
    assert ranks(fit(ms.MultiStudyFactors(), with_owners([[1], [1]]))) == (2, [0])


@pytest.mark.parametrize("name", ["uneven-100", pytest.param("many-200", marks=pytest.mark.long)])
def test_uneven_and_many_studies(name):
    work = simulate(name, 0)
    result = fit(ms.MultiStudyFactors(), work)
    assert has_true_ranks(result, work)
    assert covariance_errors(result, work)[0] < 0.12


@pytest.mark.long
def test_the_chosen_counts_have_the_least_bic():
    work = studies(np.random.default_rng(0), [400, 500], variables=20, shared=3, specific=1, terms=1)
    chosen = fit(ms.MultiStudyFactors("flat"), work)
    assert ranks(chosen) == (3, [1, 1])
    assert chosen.criteria["parameters"] == (60 - 3) + 2 * 20 + 2 * 2 * 20 + 20
    for shared, specific in [(2, 2), (4, 0)]:
        assert fit(ms.MultiStudyFactors("flat", shared, specific), work).criteria["bic"] > chosen.criteria["bic"]
    generous = fit(ms.MultiStudyFactors(ms.FlatPrior("aic")), work)
    assert generous.criteria["aic"] <= chosen.criteria["aic"] + 0.01


def test_missing_cells_are_imputed_and_cost_little():
    work = with_owners([[1, 1, 1], [1, 1, 1], [1, 0, 0]])
    x = work.with_gaps(0.2, 0).x
    strongest = (work.specific[1] ** 2).sum(0).argmax()
    x[work.study == 1, strongest] = np.nan
    result = fit(ms.MultiStudyFactors(), replace(work, x=x))
    assert ranks(result) == (2, [1, 0, 0])
    error, gone = result.fitted().to_numpy() - work.mean, np.isnan(x)
    assert error[gone].std() < 0.35 * work.mean[gone].std()
    assert error[work.study == 1, strongest].std() < 0.35 * work.mean[work.study == 1, strongest].std()
    assert (result.corrected().isna().to_numpy() == gone).all()
    assert f"x{strongest} in 1" in result.summary()
    assert np.isfinite(result.noise.to_numpy()).all()
