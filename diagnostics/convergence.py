"""ArviZ's convergence diagnostics, summed up over a fit's parameters."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

MOST_ENTRIES = 500  # of one parameter. ArviZ takes about a millisecond for each.


class Mixing(NamedTuple):
    """The worst rank-normalised R-hat among some parameters, and their median bulk effective sample size."""

    r_hat: float  # NaN for a single chain
    worst: str  # the parameter that has it
    effective_size: float
    complete: bool  # whether every entry was looked at, or only an even spread of them


def arviz_mixing(draws: Mapping[str, np.ndarray]) -> Mixing:
    """Diagnose `draws` (chain, draw, …). Constant entries say nothing."""
    from arviz_stats.base import array_stats  # slow to import, and only samplers' summaries need it

    r_hats, sizes, complete = {}, [], True
    for name, values in draws.items():
        entries = values.reshape(*values.shape[:2], values[0, 0].size)
        complete &= entries.shape[2] <= MOST_ENTRIES
        entries = entries[..., :: 1 + max(entries.shape[2] - 1, 0) // MOST_ENTRIES]
        entries = entries[..., entries.min((0, 1)) < entries.max((0, 1))].astype(float)
        if not entries.size:
            continue
        with warnings.catch_warnings(action="ignore"):  # an indicator that seldom changes has constant halves
            if len(entries) > 1:
                r_hats[name] = float(np.nanmax(array_stats.rhat(entries, chain_axis=0, draw_axis=1)))
            sizes.append(array_stats.ess(entries[..., :: 1 + entries.shape[2] // 50], chain_axis=0, draw_axis=1))
    worst = max(r_hats, key=r_hats.__getitem__, default="")
    effective_size = float(np.nanmedian(np.concat(sizes))) if sizes else np.nan
    return Mixing(r_hats.get(worst, np.nan), worst, effective_size, complete)
