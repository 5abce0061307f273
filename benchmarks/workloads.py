"""Simulated data with known truth, in plain NumPy and independent of the library's models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

Generator = np.random.Generator
DIET_SIZES = [1257, 1444, 2126, 4940, 2314, 897]  # the groups of the HCHS/SOL diet study


@dataclass(frozen=True)
class Workload:
    """x = mean + noise, where mean = offsets + covariates @ effects + f @ shared + l @ specific[study]."""

    x: np.ndarray  # (n, p)
    study: np.ndarray  # (n,)
    covariates: np.ndarray  # (n, C)
    mean: np.ndarray  # (n, p)
    scores: np.ndarray  # (n, K): f
    effects: np.ndarray  # (C, p)
    shared: np.ndarray  # (K, p)
    specific: np.ndarray  # (S, L, p)
    noise: np.ndarray  # (S, p) variances

    @property
    def terms(self) -> list[str]:
        return [f"v{c}" for c in range(self.covariates.shape[1])]

    @property
    def frame(self) -> pd.DataFrame:
        labels = pd.DataFrame(self.covariates, columns=self.terms).assign(study=self.study)
        return pd.concat([labels, pd.DataFrame(self.x).add_prefix("x")], axis=1)

    @property
    def residuals(self) -> np.ndarray:
        """What least squares on the studies and covariates leaves."""
        design = np.c_[np.eye(len(self.noise))[self.study], self.covariates]
        return self.x - design @ np.linalg.lstsq(design, self.x)[0]

    def with_gaps(self, share: float, seed: int) -> "Workload":
        """The same, with cells missing at random."""
        gone = np.random.default_rng(seed).random(self.x.shape) < share
        return replace(self, x=np.where(gone, np.nan, self.x))


def observe(
    rng: Generator,
    study: np.ndarray,
    covariates: np.ndarray,
    offsets: np.ndarray | float,
    effects: np.ndarray,
    shared: np.ndarray,
    noise: np.ndarray,
    specific: np.ndarray | None = None,
) -> Workload:
    """Draw the scores and the noise."""
    specific = np.zeros((len(noise), 0, noise.shape[1])) if specific is None else specific
    scores = rng.standard_normal((len(study), len(shared)))
    mean = offsets + covariates @ effects + scores @ shared
    for s, own in enumerate(specific):
        mean[study == s] += rng.standard_normal(((study == s).sum(), len(own))) @ own
    return Workload(
        rng.normal(mean, np.sqrt(noise[study])), study, covariates, mean, scores, effects, shared, specific, noise
    )


def bands(rng: Generator, rows: int, variables: int, batches: int) -> Workload:
    """Ten overlapping bands of unit loadings (Avalos-Pacheco et al. 2022), each over 13% of the variables.

    With batches there is a covariate with effects of ±2, and alternate batches differ in mean by 2
    and in noise variance by half.
    """
    position, width = np.arange(variables), round(0.13 * variables)
    first = np.rint(np.arange(10) * (variables - width) / 9)[:, None]
    shared = ((position >= first) & (position < first + width)).astype(float)
    study = rng.integers(batches, size=rows)
    if batches == 1:
        return observe(rng, study, np.zeros((rows, 0)), 0, np.zeros((0, variables)), shared, np.ones((1, variables)))
    covariates, odd = 3 * rng.random((rows, 1)), np.arange(batches)[:, None] % 2
    offsets, effects = 2 * (1 - odd[study]), np.where(position < variables // 2, -2, 2)[None]
    return observe(rng, study, covariates, offsets, effects, shared, (0.5 + 0.25 * odd) * np.ones(variables))


def sparse_loadings(rng: Generator, shape: tuple[int, ...], share: float, low: float, high: float) -> np.ndarray:
    signs = rng.choice([-1, 0, 1], shape, p=[share / 2, 1 - share, share / 2])
    return signs * rng.uniform(low, high, shape)


def scattered(rng: Generator, rows: int, variables: int, factors: int, share: float = 0.15) -> Workload:
    """Loadings of mixed size anywhere, noise that varies 30-fold, three batches, and units from 1e-4 to 1e4."""
    study, covariates = rng.integers(3, size=rows), rng.standard_normal((rows, 1))
    unit = 10 ** rng.uniform(-4, 4, variables)
    offsets, effects = rng.normal(0, 3, (3, variables))[study], rng.standard_normal((1, variables))
    noise = 0.1 * 30 ** rng.random(variables) * rng.uniform(0.5, 2, (3, variables))
    shared = sparse_loadings(rng, (factors, variables), share, 0.3, 1.5)
    return observe(rng, study, covariates, offsets * unit, effects * unit, shared * unit, noise * unit**2)


def studies(
    rng: Generator, sizes: Sequence[int], variables: int, shared: int, specific: int, terms: int = 0
) -> Workload:
    """Shared and specific loadings, a third of them non-zero, as in the simulations of De Vito et al."""
    study = np.arange(len(sizes)).repeat(sizes)
    covariates = rng.random((len(study), terms))
    return observe(
        rng,
        study,
        covariates,
        0,
        rng.integers(-1, 2, (terms, variables)),
        sparse_loadings(rng, (shared, variables), 1 / 3, 0.6, 1),
        rng.uniform(0.1, 1, (len(sizes), variables)),
        sparse_loadings(rng, (len(sizes), specific, variables), 1 / 3, 0.3, 1),
    )


def lopsided(rng: Generator, rows: int = 60, variables: int = 200) -> Workload:
    """Pure noise, in two shifted batches that are split 90/10 and 10/90 between cases and controls."""
    study, none = np.arange(2).repeat(rows // 2), np.zeros((1, variables))
    case = (np.arange(rows) % 10 == 0) == study
    offsets, noise = rng.normal(0, 2, (2, variables))[study], rng.uniform(0.5, 2, (2, variables))
    return observe(rng, study, case[:, None] * 1.0, offsets, none, none[:0], noise)


DESIGNS: dict[str, Callable[[Generator], Workload]] = {
    **{f"batch-{p}": partial(bands, rows=200, variables=p, batches=2) for p in (250, 500)},
    **{f"bands-{p}": partial(bands, rows=100, variables=p, batches=1) for p in (1000, 1500)},
    "batch-5000": partial(bands, rows=1000, variables=5000, batches=4),
    "scattered-300": partial(scattered, rows=200, variables=300, factors=6),
    "scattered-40": partial(scattered, rows=500, variables=40, factors=4, share=0.3),
    "noise-300": partial(scattered, rows=200, variables=300, factors=0),
    **{
        f"msfa-{p}": partial(studies, sizes=[n] * 5, variables=p, shared=4, specific=4)
        for n, p in [(100, 100), (500, 500), (1000, 5000)]
    },
    "msfr-42": partial(studies, sizes=DIET_SIZES, variables=42, shared=4, specific=1, terms=9),
    "msfr-20": partial(studies, sizes=[500] * 2, variables=20, shared=3, specific=1, terms=2),
    "lopsided-200": lopsided,
    "uneven-100": partial(studies, sizes=[25, 60, 200, 1500], variables=100, shared=3, specific=2, terms=1),
    "many-200": partial(studies, sizes=[100] * 200, variables=60, shared=3, specific=1),
}


def simulate(name: str, seed: int) -> Workload:
    return DESIGNS[name](np.random.default_rng(seed))
