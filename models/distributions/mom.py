"""Moment (MOM) priors: non-local densities, which vanish at zero."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample


class _MomentDensity(dist.Distribution):
    """A density centred on zero, multiplied by x² so that it vanishes there. Events are scalars."""

    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    reparametrized_params: ClassVar[list[str]] = ["scale"]
    support = constraints.real

    def __init__(self, scale: ArrayLike = 1.0, *, validate_args: bool | None = None) -> None:
        self.scale = scale
        super().__init__(batch_shape=jnp.shape(scale), validate_args=validate_args)

    def _local(self) -> dist.Distribution:
        """The density before it is multiplied by x²."""
        raise NotImplementedError

    def _magnitude(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws of |x| / scale."""
        raise NotImplementedError

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Exact draws, of shape `sample_shape + batch_shape`: a magnitude with a random sign."""
        size_key, sign_key = jax.random.split(key)
        shape = self.shape(sample_shape)
        return self._magnitude(size_key, shape) * jax.random.rademacher(sign_key, shape) * self.scale

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log density at `value`, which is −∞ at zero."""
        local = self._local()
        zero = jnp.equal(value, 0)
        # Keeping zero out of the logarithm keeps the gradient of a mixture finite there.
        log_square = jnp.where(zero, -jnp.inf, 2 * jnp.log(jnp.abs(jnp.where(zero, 1.0, value))))
        return log_square - jnp.log(local.variance) + local.log_prob(value)

    @property
    def mean(self) -> jax.Array:
        """Zero, by symmetry."""
        return jnp.zeros(self.batch_shape)


class NormalMOM(_MomentDensity):
    """The Normal moment prior of Johnson and Rossell (2010).

        p(x) = (x² / σ²) N(x; 0, σ²)

    Parameters
    ----------
    scale : array
        σ, whose shape is the batch shape. The modes lie at ±√2 σ.

    Examples
    --------
    >>> float(NormalMOM(scale=0.5).variance)
    0.75
    """

    def _local(self) -> dist.Distribution:
        return dist.Normal(0.0, self.scale)

    def _magnitude(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.linalg.norm(jax.random.normal(key, (3, *shape)), axis=0)

    @property
    def variance(self) -> jax.Array:
        """3σ²."""
        return 3 * jnp.square(self.scale)


class LaplaceMOM(_MomentDensity):
    """The Laplace moment prior of Avalos-Pacheco, Rossell and Savage (2022).

        p(x) = x² / (4λ³) exp(−|x| / λ)

    Parameters
    ----------
    scale : array
        λ, whose shape is the batch shape. The modes lie at ±2λ.

    Examples
    --------
    >>> float(LaplaceMOM(scale=0.5).variance)
    3.0
    """

    def _local(self) -> dist.Distribution:
        return dist.Laplace(0.0, self.scale)

    def _magnitude(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.exponential(key, (3, *shape)).sum(0)

    @property
    def variance(self) -> jax.Array:
        """12λ²."""
        return 12 * jnp.square(self.scale)
