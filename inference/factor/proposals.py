"""Guesses at loadings, from the spectrum of the data or of what a fit leaves of them."""

from itertools import pairwise

import numpy as np

from multistudy.inference.factor.rotation import simplified
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.scores import infer_scores
from multistudy.inference.factor.sources import PIECE
from multistudy.inference.factor.spectrum import OVERSAMPLE, noise_edge, power_step, sketch
from multistudy.inference.factor.state import SHARED, State
from multistudy.models.arrays import Array


def principal_axes(rows: Rows, least: int, most: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Loadings (rank, p) and noise variances (p,) of all the studies together.

    The rank counts singular values beyond those of noise. That needs even noise, so each power step
    also re-estimates every variable's noise and weights it accordingly.
    """
    x, seen = np.asarray(rows.x, np.float32)[: rows.bounds[-1]], rows.counts.sum(0)
    freedom = max(float(rows.sizes.sum()) - len(rows.sizes) - rows.terms, 1.0)
    share = seen / rows.sizes.sum()  # zeros stand for missing cells, and shrink the products by this
    total = np.maximum(rows.squares.sum(0) / freedom, 1e-12)
    # In real data nearly every direction passes the edge, if variables are many. The search can add more.
    most = min(most, max(least, int(freedom / 3), 1))
    noise, size = total, max(least + OVERSAMPLE, 24)
    projected = sketch(x, size, rng)
    for _ in range(5):
        values, projected = power_step(x, projected, 1 / noise)
        rank = int(np.clip((values > noise_edge(freedom, x.shape[1])).sum(), least, most))
        loadings = projected[:rank] * np.sqrt((1 - freedom / values[:rank, None].clip(1e-9)).clip(0.01) / freedom)
        # Each factor's scores use up one row's worth of the noise.
        noise = ((total - (loadings**2).sum(0)) / max(1 - rank / freedom, 0.5)).clip(0.02 * total, total)
        if rank + OVERSAMPLE > len(values) and size < min(x.shape):
            size *= 2
            projected = np.vstack([projected, sketch(x, size, rng)[len(values) :]])
    return loadings / share, noise / share


def shared_part(rows: Rows, loadings: np.ndarray, noise: np.ndarray, least: int, most: int) -> np.ndarray:
    """The combinations of pooled `loadings` that vary in every study.

    Across studies, the harmonic mean of the scores' covariances stays near their average along a
    shared factor, and falls to the level of the noise along one that some study lacks.
    """
    rank = len(loadings)
    readout = np.linalg.pinv(loadings / np.sqrt(noise)) / np.sqrt(noise)[:, None]
    error = readout.T * noise @ readout
    grams = np.stack([(scores := rows.x[own] @ readout).T @ scores for own in rows.studies()])
    # Small studies say little, and lean on the pooled covariance.
    sizes, prior = rows.sizes[:, None, None], rank / 4
    covariances = (grams + prior * grams.sum(0) / sizes.sum()) / (sizes + prior) + 1e-9 * np.eye(rank)
    votes = rows.sizes / (rows.sizes + 10 * rank)
    average = np.average(covariances, 0, votes)
    harmonic = np.linalg.inv(np.average(np.linalg.inv(covariances), 0, votes))
    root = np.linalg.cholesky(average)
    inverse = np.linalg.inv(root)
    kept, directions = np.linalg.eigh(inverse @ (harmonic - error) @ inverse.T)
    count = int(np.clip((kept > 0.5).sum(), least, most))
    return (root @ directions[:, ::-1][:, :count]).T @ loadings


def residuals(rows: Rows, state: State) -> tuple[np.ndarray, np.ndarray]:
    """What `state` leaves of each study, zero where missing, divided by its noise's spread; and that spread."""
    result, spreads = np.empty((rows.bounds[-1], rows.x.shape[1]), np.float32), []
    counts = np.broadcast_to(rows.counts, rows.squares.shape)
    for study, own in enumerate(rows.studies()):
        mean, variance, precision = state.of_study(study)
        known, covariance = state.spans[SHARED].start, 0.0
        used = mean.any(1) | (np.arange(len(mean)) < known)
        mean, variance, split = mean[used], variance[used], rows.splits[study]
        for start, stop in pairwise(np.unique([own.start, *range(split, own.stop, PIECE), own.stop])):
            x, design, left = rows.x[start:stop], rows.design[start:stop], result[start:stop]
            observed = None if rows.observed is None or start < split else rows.observed[start:stop]
            scores = infer_scores(x, design, observed, mean, variance, precision)
            np.matmul(np.c_[design, scores.mean], mean, out=left, dtype=np.float32)
            np.subtract(x, left, out=left, casting="same_kind")
            if observed is not None:
                left *= observed
            covariance += scores.covariance.mean(0) * len(x) / (own.stop - own.start)
        left, doubt = result[own], (covariance @ mean[known:] * mean[known:]).sum(0)
        spreads.append(np.sqrt((1 + np.einsum("ij,ij->j", left, left)) / (1 + counts[study]) + doubt))
        left /= spreads[-1].astype(np.float32)
    return result, np.stack(spreads)


def next_columns(residual: np.ndarray, size: float, least: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Loadings for the directions of a `residual` of `size` rows that stand out from unit noise."""
    projected = sketch(residual, max(least, 8) + OVERSAMPLE, rng)
    for _ in range(3):
        values, projected = power_step(residual, projected, np.ones(1))
    count = min(max((values > noise_edge(size, residual.shape[1])).sum(), least), most)
    return projected[:count] * np.sqrt((1 - size / values[:count, None].clip(1e-9)).clip(0.1) / size)


def common_direction(specific: list[np.ndarray], noise: Array) -> tuple[np.ndarray, list[np.ndarray], float]:
    """The direction that the studies' own loadings have most in common, as a shared column (1, p).

    Also returns what is left of each study's loadings, and the studies' mean agreement, from 0 to 1.
    """
    bases = [np.linalg.qr((own / np.sqrt(noise)).T)[0].T for own in specific]
    stacked = np.vstack(bases)
    direction = stacked[np.argmax(((stacked @ stacked.T) ** 2).sum(1))]
    for _ in range(20):
        direction = stacked @ direction @ stacked
        agreement = np.linalg.norm(direction)
        direction /= agreement
    taken, rest = [], []
    for own in specific:
        if len(own):
            mix = np.linalg.lstsq((own / np.sqrt(noise)).T, direction)[0]
            part, own = split_off(own, mix)
            taken.append(part)
        rest.append(own)
    return np.mean(taken, 0), rest, float(agreement / len(specific))


def split_off(loadings: np.ndarray, mix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn `loadings` into the column (1, p) in the direction `mix`, and the others."""
    turn = np.linalg.svd(mix[None])[2]
    return np.sign(turn[0] @ mix) * turn[:1] @ loadings, simplified(turn[1:] @ loadings)
