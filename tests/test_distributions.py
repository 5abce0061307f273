"""The custom distributions, against quadrature."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.diagnostics import effective_sample_size
from scipy import integrate, stats

from multistudy.inference.factor.updates import Beta, Gamma, NaturalParameters, tilted
from multistudy.models import LaplaceMOM, NormalMOM, SpikeAndSlab
from multistudy.models.priors.spike_slab import SLABS

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {kind: shape for kind, (shape, *_) in SLABS.items()}
PUBLIC = {
    "normal mom": lambda: NormalMOM(0.7),
    "laplace mom": lambda: LaplaceMOM(0.4),
    "mixture": lambda: SpikeAndSlab(0.3, dist.Normal(0.0, 0.1), NormalMOM(0.7)),
    "off-centre mixture": lambda: SpikeAndSlab(0.6, dist.Laplace(-1.0, 0.2), LaplaceMOM(0.4)),
}
GRID = np.linspace(-20, 20, 400_001)


def assert_draws_follow(distribution, grid=GRID):
    cdf = integrate.cumulative_simpson(np.exp(distribution.log_prob(grid)), x=grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=1e-6)
    draws = np.asarray(distribution.sample(jax.random.key(0), (20_000,)))
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cdf)).pvalue > 1e-4


@pytest.mark.parametrize("name", PUBLIC)
def test_density_moments_and_draws_agree(name):
    distribution = PUBLIC[name]()
    density = np.exp(distribution.log_prob(GRID))
    mean = integrate.simpson(GRID * density, x=GRID)
    assert distribution.mean == pytest.approx(mean, abs=1e-7)
    assert distribution.variance == pytest.approx(integrate.simpson((GRID - mean) ** 2 * density, x=GRID))
    assert_draws_follow(distribution)


def test_moment_densities_match_their_formulas():
    x = np.array([-2.0, 0.0, 0.3])
    np.testing.assert_allclose(np.exp(NormalMOM(0.7).log_prob(x)), x**2 / 0.49 * stats.norm.pdf(x, 0, 0.7))
    np.testing.assert_allclose(np.exp(LaplaceMOM(0.4).log_prob(x)), x**2 / (4 * 0.4**3) * np.exp(-abs(x) / 0.4))


@pytest.mark.parametrize("kind", ["mom", "laplace-mom"])
def test_published_constants_separate_spike_and_slab(kind):
    shape, spike, slab = SLABS[kind]
    inside = np.linspace(-(0.1**0.5), 0.1**0.5, 2001)
    local = SHAPES["laplace" if shape.laplace else "normal"]
    masses = [
        integrate.simpson(np.exp(d.log_prob(inside)), x=inside)
        for d in (local.distribution(spike), shape.distribution(slab))
    ]
    np.testing.assert_allclose(masses, [0.95, 0.05], atol=1e-4)


def test_mixture_broadcasts_and_crosses_jit():
    mixture = SpikeAndSlab(jnp.array([[0.0], [1.0]]), dist.Normal(0.0, 1e-3), LaplaceMOM(jnp.ones(3)))
    draws = jax.jit(lambda d: d.sample(jax.random.key(0), (50,)))(mixture)
    assert draws.shape == mixture.log_prob(draws).shape == (50, 2, 3)
    assert mixture.variance.shape == (2, 3)
    assert abs(draws[:, 0]).max() < 0.01 < abs(draws[:, 1]).min()
    assert len(np.unique(draws)) == draws.size


def test_gradient_is_finite_at_zero():
    assert jax.grad(PUBLIC["mixture"]().log_prob)(0.0) == 0


@pytest.mark.parametrize("probs", [0.0, 0.3, 1.0])
def test_gradients_are_right_also_where_one_component_has_no_weight(probs):
    def density(probs, scale, x):
        return (1 - probs) * jnp.exp(dist.Normal(0, 0.3).log_prob(x)) + probs * jnp.exp(NormalMOM(scale).log_prob(x))

    def log_prob(probs, scale, x):
        return SpikeAndSlab(probs, dist.Normal(0, 0.3), NormalMOM(scale)).log_prob(x)

    at = probs, 0.7, 0.5
    expected = np.array(jax.grad(density, (0, 1, 2))(*at)) / density(*at)
    np.testing.assert_allclose(jax.grad(log_prob, (0, 1, 2))(*at), expected, atol=1e-12)
    assert np.isfinite(jax.grad(log_prob, (0, 1, 2))(probs, 0.7, 30.0)).all()


def test_bad_parameters_are_refused():
    with pytest.raises(ValueError, match="scale"):
        NormalMOM(-1.0)
    with pytest.raises(ValueError, match="probs"):
        SpikeAndSlab(1.5, dist.Normal(), NormalMOM())


def test_mixture_works_in_a_users_own_model():
    prior = SpikeAndSlab(0.5, dist.Normal(0.0, 0.3), NormalMOM(0.6))

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", prior), 0.5), obs=1.0)

    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = np.asarray(mcmc.get_samples()["effect"])
    exact = np.average(GRID, weights=np.exp(prior.log_prob(GRID)) * stats.norm.pdf(1.0, GRID, 0.5))
    assert abs(draws.mean() - exact) < 4 * draws.std() / effective_sample_size(draws[None]) ** 0.5


@pytest.mark.parametrize("kind", SHAPES)
@given(log_width=st.floats(-4, 0.5), log_a=st.floats(-2, 5), z=st.floats(-30, 30))
def test_tilted_moments_match_quadrature(kind, log_width, log_a, z):
    shape, width, a = SHAPES[kind], 10**log_width, 10**log_a
    b = z * a**0.5
    tilt = tilted.tilt(shape, width, NaturalParameters(a, b))
    # Should the closed form be far off, this window misses the mass and the first check fails.
    low, high = (float(tilt.mean + side * 40 * tilt.variance**0.5) for side in (-1, 1))
    total = np.zeros(4)
    for start, stop in pairwise(sorted({low, float(np.clip(0, low, high)), high})):
        x = np.linspace(start, stop, 20_001)
        weight = np.exp(shape.distribution(width).log_prob(x) + b * x - a * x**2 / 2 - tilt.log_evidence)
        standard = (x - tilt.mean) / tilt.variance**0.5
        total += integrate.simpson(
            [x**0, standard, standard**2, shape.statistic(x) / tilt.statistic] * np.asarray(weight), x=x
        )
    np.testing.assert_allclose(total, [1, 0, 1, 1], atol=1e-6)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(
    ("width", "a", "b"), [(0.3, 20.0, 4.0), (0.3, 400.0, -240.0), (0.01, 5.0, 3.0), (0.5, 0.0, 0.0)]
)
def test_tilted_draws_follow_their_density(kind, width, a, b):
    assert_draws_follow(tilted.Tilted(SHAPES[kind], width, NaturalParameters(jnp.asarray(a), jnp.asarray(b))))


@pytest.mark.parametrize(
    ("factor", "ours", "prior"),
    [
        (Gamma(3.0, 2.0), stats.gamma(3, scale=1 / 2), stats.gamma(0.5, scale=1 / 0.7)),
        (Beta(3.0, 9.0), stats.beta(3, 9), stats.beta(0.5, 0.7)),
    ],
)
def test_divergences_match_quadrature(factor, ours, prior):
    assert float(factor.kl_divergence(0.5, 0.7)) == pytest.approx(
        ours.expect(lambda x: ours.logpdf(x) - prior.logpdf(x))
    )
