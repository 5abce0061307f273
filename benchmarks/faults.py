"""Simulated batches with one fault each, of the kinds that real batches have. Plain NumPy, with known truth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

FAULTS = ("none", "gains", "platforms", "bad rows", "uneven rows", "bad cells", "typo", "composition")


@dataclass(frozen=True)
class Batches:
    """Measured values `x`, and the `clean` ones that a perfect correction would give."""

    x: np.ndarray  # (n, p)
    study: np.ndarray  # (n,)
    clean: np.ndarray  # (n, p)
    spoiled: np.ndarray  # (n, p): the cells that the fault made worthless
    loadings: np.ndarray  # (K, p)
    gains: np.ndarray  # (S, p)
    factor_means: np.ndarray  # (S, K)

    @property
    def frame(self) -> pd.DataFrame:
        """The column `study`, and the variables."""
        return pd.concat([pd.DataFrame({"study": self.study}), pd.DataFrame(self.x).add_prefix("x")], axis=1)

    def error(self, corrected: np.ndarray | pd.DataFrame) -> float:
        """The root mean square distance from the clean values over the unspoiled cells, both in z-scores."""
        ours, clean = (np.ma.array(np.asarray(table), mask=self.spoiled) for table in (corrected, self.clean))
        gap = ours.anom(0) / ours.std(0) - clean.anom(0) / clean.std(0)
        return float(np.sqrt((gap**2).mean()))


def batches(fault: str, seed: int, rows: int = 300, variables: int = 300, factors: int = 6) -> Batches:
    """Three batches of sparse factors and unit noise, with N(0, 1) shifts and one of the `FAULTS`."""
    if fault not in FAULTS:
        raise ValueError(f"fault must be one of {FAULTS}, not {fault!r}.")
    rng = np.random.default_rng(seed)
    study = rng.permutation(rows) % 3
    size = rng.uniform(0.5, 1.2, (factors, variables))
    loadings = size * rng.choice([-1, 0, 1], size.shape, p=[0.075, 0.85, 0.075])
    shifts = rng.standard_normal((3, variables))
    scores = rng.standard_normal((rows, factors))
    noise = rng.standard_normal((rows, variables))

    gains = np.ones((3, variables))
    factor_means = np.zeros((3, factors))
    spoiled = np.zeros((rows, variables), bool)
    match fault:
        case "gains":
            gains = rng.lognormal(0, 0.4, gains.shape)
        case "platforms":
            gains *= 2.0 ** np.array([[0], [1], [-1]])
        case "bad rows":
            spoiled[rng.choice(rows, rows // 50, replace=False)] = True
            noise[spoiled] *= 6
        case "uneven rows":
            noise *= rng.lognormal(0, 0.4, (rows, 1))
        case "bad cells":
            spoiled = rng.random(spoiled.shape) < 1 / 200
            noise[spoiled] += 15 * np.sign(rng.standard_normal(spoiled.sum()))
        case "typo":
            spoiled[rng.integers(rows), rng.integers(variables)] = True
            noise[spoiled] = 10_000
        case "composition":
            factor_means[:, 0] = -1.5, 0, 1.5
            factor_means[:, 1] = 0, 1.5, -1.5
    clean = (scores + factor_means[study]) @ loadings + noise
    return Batches(shifts[study] + gains[study] * clean, study, clean, spoiled, loadings, gains, factor_means)
