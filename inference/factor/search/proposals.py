"""Guesses at loadings, from the spectrum of the data or of what a fit leaves of them. Loadings are (K, p)."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from multistudy.inference.factor.backend.sources import PIECE
from multistudy.inference.factor.backend.tiles import Tiles
from multistudy.inference.factor.e_step import Rows, infer_scores
from multistudy.inference.factor.rotation import sparse_rotation
from multistudy.inference.factor.search.spectrum import OVERSAMPLE, noise_edge, power_step, sketch
from multistudy.inference.factor.state import State
from multistudy.models.arrays import Array


def pooled_axes(tiles: Tiles, least: int, most: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The `principal_axes` of all the studies together."""
    totals = tiles.totals
    x = np.asarray(tiles.rows.x, np.float32)[: tiles.bounds[-1]]
    degrees = max(float(totals.sizes.sum()) - len(totals.sizes) - totals.terms, 1.0)
    loadings, noise = principal_axes(x, np.asarray(totals.squares).sum(0), degrees, least, most, rng)
    # Zeros stand for missing cells, and have shrunk the products by this share.
    observed_share = totals.counts.sum(0) / totals.sizes.sum()
    return loadings / observed_share, noise / observed_share


def at_one_scale(tiles: Tiles, levels: np.ndarray) -> Tiles:
    """The rows in single precision, with each study's variance divided by the exponential of its `levels` (S, 1)."""
    x = np.array(tiles.rows.x, np.float32)
    for own, level in zip(tiles.studies(), levels, strict=True):
        x[own] *= np.exp(-level / 2, dtype=np.float32)
    totals = replace(tiles.totals, squares=tiles.totals.squares * np.exp(-levels))
    return replace(tiles, rows=tiles.rows._replace(x=x), totals=totals)


def principal_axes(
    x: np.ndarray, squares: np.ndarray, degrees: float, least: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Between `least` and `most` loadings, and the noise variances (p,), of rows `x` with these sums of `squares`.

    The rank counts singular values beyond those of noise. That needs even noise, so each power step
    also re-estimates every variable's noise and weights it accordingly.
    """
    variance = np.maximum(squares / degrees, 1e-12)
    # In real data nearly every direction passes the edge, if variables are many. The search can add more.
    most = min(most, max(least, int(degrees / 3), 1))

    noise = variance
    size = max(least + OVERSAMPLE, 24)
    projected = sketch(x, size, rng)
    for _ in range(5):
        values, projected = power_step(x, projected, 1 / noise)
        rank = int(np.clip((values > noise_edge(degrees, x.shape[1])).sum(), least, most))
        loadings = projected[:rank] * np.sqrt((1 - degrees / values[:rank, None].clip(1e-9)).clip(0.01) / degrees)
        # Each factor's scores use up one row's worth of the noise.
        noise = ((variance - (loadings**2).sum(0)) / max(1 - rank / degrees, 0.5)).clip(0.02 * variance, variance)
        if rank + OVERSAMPLE > len(values) and size < min(x.shape):
            size *= 2
            projected = np.vstack([projected, sketch(x, size, rng)[len(values) :]])
    return loadings, noise


def shared_part(tiles: Tiles, loadings: np.ndarray, noise: np.ndarray, least: int, most: int) -> np.ndarray:
    """The combinations of pooled `loadings` that vary in every study.

    Across studies, the harmonic mean of the scores' covariances stays near their average along a
    shared factor, and falls to the level of the noise along one that some study lacks.
    """
    rank = len(loadings)
    to_scores = np.linalg.pinv(loadings / np.sqrt(noise)) / np.sqrt(noise)[:, None]
    score_error = to_scores.T * noise @ to_scores
    scores = [tiles.rows.x[own] @ to_scores for own in tiles.studies()]
    grams = np.stack([own.T @ own for own in scores])

    # Small studies say little, and lean on the pooled covariance.
    sizes = tiles.totals.sizes
    prior_rows = rank / 4
    covariances = (grams + prior_rows * grams.sum(0) / sizes.sum()) / (sizes[:, None, None] + prior_rows)
    covariances += 1e-9 * np.eye(rank)
    study_weights = sizes / (sizes + 10 * rank)
    average = np.average(covariances, 0, study_weights)
    harmonic = np.linalg.inv(np.average(np.linalg.inv(covariances), 0, study_weights))

    root = np.linalg.cholesky(average)
    whiten = np.linalg.inv(root)
    shared_fraction, directions = np.linalg.eigh(whiten @ (harmonic - score_error) @ whiten.T)
    count = int(np.clip((shared_fraction > 0.5).sum(), least, most))
    return (root @ directions[:, ::-1][:, :count]).T @ loadings


def residuals(tiles: Tiles, state: State) -> tuple[np.ndarray, np.ndarray]:
    """What `state` leaves of each row, zero where missing, over its standard deviation; and those (S, p)."""
    totals = tiles.totals
    counts = np.broadcast_to(totals.counts, totals.squares.shape)
    known = state.score_span.start
    result = np.empty((tiles.bounds[-1], totals.variables), np.float32)
    deviations = []
    for study, own in enumerate(tiles.studies()):
        parameters = state.of_study(study)
        used = parameters.mean.any(1) | (np.arange(len(parameters.mean)) < known)
        parameters = parameters._replace(mean=parameters.mean[used], variance=parameters.variance[used])
        if parameters.score_precision is not None:
            own_precision = parameters.score_precision[np.ix_(used[known:], used[known:])]
            parameters = parameters._replace(score_precision=own_precision)

        split = tiles.splits[study]
        score_covariance = 0.0
        for start, stop in pairwise(np.unique([own.start, *range(split, own.stop, PIECE), own.stop])):
            observed = None if tiles.rows.observed is None or start < split else tiles.rows.observed[start:stop]
            rows = Rows(tiles.rows.x[start:stop], tiles.rows.design[start:stop], observed)
            scores = infer_scores(rows, parameters)
            residual = result[start:stop]
            np.matmul(np.c_[rows.design, scores.mean], parameters.mean, out=residual, dtype=np.float32)
            np.subtract(rows.x, residual, out=residual, casting="same_kind")
            if observed is not None:
                residual *= observed
            score_covariance += scores.covariance.mean(0) * len(rows.x) / (own.stop - own.start)

        loadings = parameters.mean[known:]
        from_scores = (np.matmul(score_covariance, loadings) * loadings).sum(0)
        squares = np.einsum("ij,ij->j", result[own], result[own])
        one_row = 1.0 if state.batch is None else 1 / parameters.precision
        deviations.append(np.sqrt((one_row + squares) / (1 + counts[study]) + from_scores))
        result[own] /= deviations[-1].astype(np.float32)
    return result, np.stack(deviations)


def next_columns(residual: np.ndarray, rows: float, least: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Loadings for the directions that stand out from unit noise in a `residual`, which stands for so many `rows`."""
    projected = sketch(residual, max(least, 8) + OVERSAMPLE, rng)
    for _ in range(3):
        values, projected = power_step(residual, projected, np.ones(1))
    count = min(max((values > noise_edge(rows, residual.shape[1])).sum(), least), most)
    return projected[:count] * np.sqrt((1 - rows / values[:count, None].clip(1e-9)).clip(0.1) / rows)


def common_direction(specific: list[np.ndarray], noise: Array) -> tuple[np.ndarray, list[np.ndarray], float]:
    """The direction that the studies' own loadings have most in common, as a shared column (1, p).

    Also returns what is left of each study's loadings, and the studies' mean agreement, from 0 to 1.
    """
    # Power iteration on the sum of the projectors onto the studies' subspaces
    bases = np.vstack([np.linalg.qr((own / np.sqrt(noise)).T).Q.T for own in specific])
    direction = bases[np.argmax(((bases @ bases.T) ** 2).sum(1))]
    for _ in range(20):
        direction = bases @ direction @ bases
        eigenvalue = np.linalg.norm(direction)
        direction /= eigenvalue

    taken = []
    rest = []
    for own in specific:
        if len(own):
            combination = np.linalg.lstsq((own / np.sqrt(noise)).T, direction)[0]
            column, own = split_off(own, combination)
            taken.append(column)
        rest.append(own)
    return np.mean(taken, 0), rest, float(eigenvalue / len(specific))


def split_off(loadings: np.ndarray, combination: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rotate `loadings` into the column (1, p) along a `combination` of them, and the others."""
    rotation = np.linalg.svd(combination[None]).Vh
    column = np.sign(rotation[0] @ combination) * rotation[:1] @ loadings
    return column, sparse_rotation(rotation[1:] @ loadings)
