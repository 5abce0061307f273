"""Splitting a fit's shared factors into named ones and a background. Loadings are (K, p).

The likelihood is the same under any rotation of the shared loadings. So naming changes no prediction: it picks the
rotation whose first factors are the axes that replicate, and leaves the others unnamed.
"""

import numpy as np

from multistudy.inference.factor import predict
from multistudy.inference.factor.alignment import orientation
from multistudy.inference.factor.naming.replication import RELIABLE, Axes, average_axes, congruence, match
from multistudy.inference.factor.naming.rows import SampledRows
from multistudy.inference.factor.naming.selection import shared_inclusion
from multistudy.inference.factor.naming.strength import STRONG, Spectrum, strengths
from multistudy.inference.factor.posterior import FactorPosterior, Naming
from multistudy.inference.factor.rotation import geomin, procrustes
from multistudy.inference.factor.state import SHARED, SPECIFIC
from multistudy.models.factor import FactorModel

ROWS_FOR_EACH_AXIS = 8  # with fewer, half of the rows can't tell the axes apart
MOST_AXES = 40
WORTH_ROTATING = 1.5  # the least strength of a direction. Weaker ones would mostly unsettle the others.
# Geomin's ε. A large one understates correlations. A small one is unstable, unless the named factors are all there is.
SHARP_EPSILON, SMOOTH_EPSILON = 0.002, 0.03
IN_THE_FIT = 0.8  # the least congruence of an axis with the nearest combination of the fitted loadings


def name_all(posterior: FactorPosterior, sparse: bool) -> Naming:
    """Every shared factor, the strongest first, and varimax-rotated unless the loadings are `sparse`."""
    rotation = orientation(posterior.selected(SHARED), rotate=not sparse)
    return Naming(rotation, np.eye(len(rotation)))


def are_all_strong(posterior: FactorPosterior) -> bool:
    """Whether every combination of the shared factors stands far above the noise."""
    rows = posterior.gram[:, 0, 0].sum()
    strength, _ = strengths(posterior.estimate[SHARED], _average_noise(posterior), rows)
    return bool((strength > STRONG).all())


def name_reliable(posterior: FactorPosterior, rows: SampledRows, bound: int | None, has_background: bool) -> Naming:
    """The factors that replicate, from among the broadest `bound`."""
    loadings = posterior.estimate[SHARED]
    if not len(loadings) or bound == 0:
        return Naming(np.eye(len(loadings)), np.eye(0), np.zeros(0))
    rows = _without_specific_factors(posterior, rows)
    spectrum = Spectrum.of(rows)
    clear = int((spectrum.strength > WORTH_ROTATING).sum()) if has_background else len(loadings)
    axes = _candidate_axes(rows, min(clear, bound or MOST_AXES), spectrum.noise)

    # Regress each axis on the fitted loadings. The ridge keeps it off those that were shrunk to next to nothing.
    ridge = _average_noise(posterior).mean() * loadings.shape[1] / posterior.gram[:, 0, 0].sum()
    products = loadings @ loadings.T + ridge * np.eye(len(loadings))
    directions = np.linalg.solve(products, loadings @ axes.loadings.T).T
    in_the_fit = congruence(directions @ loadings, axes.loadings).diagonal() > IN_THE_FIT
    by_reliability = np.argsort(-axes.reliability)
    chosen = by_reliability[((axes.reliability > RELIABLE) & in_the_fit)[by_reliability]][: len(loadings)]

    # The nearest rotation whose first rows are those directions
    target = np.zeros((len(loadings), len(loadings)))
    target[: len(chosen)] = directions[chosen] / np.linalg.norm(directions[chosen], axis=1, keepdims=True)
    return in_order(Naming(procrustes(target), np.eye(len(chosen)), axes.reliability[chosen]), loadings)


def with_correlations(naming: Naming, posterior: FactorPosterior, model: FactorModel) -> Naming:
    """The named factors rotated obliquely. One for which a sparse prior then selects no two loadings loses its name."""
    loadings = posterior.estimate[SHARED]
    is_complete = naming.named == len(loadings) and not (SHARED in posterior.at_bound or model.is_plain)
    oblique = geomin(naming.rotation[: naming.named] @ loadings, SHARP_EPSILON if is_complete else SMOOTH_EPSILON)
    if naming.dense:
        selected = (shared_inclusion(model.loading_prior, posterior, naming._replace(oblique=oblique)) > 0.5).sum(1)
        if (selected < 2).any():
            return with_correlations(_without(naming, int(selected.argmin())), posterior, model)
    return in_order(naming._replace(oblique=oblique), loadings)


def _without(naming: Naming, factor: int) -> Naming:
    """An uncorrelated `naming`, with one `factor` moved to the background."""
    rotation = np.r_[np.delete(naming.rotation, factor, 0), naming.rotation[[factor]]]
    reliability = None if naming.reliability is None else np.delete(naming.reliability, factor)
    return naming._replace(rotation=rotation, oblique=np.eye(naming.named - 1), reliability=reliability)


def reliability_of(posterior: FactorPosterior, rows: SampledRows, named: np.ndarray) -> np.ndarray:
    """The reliability of the axis that each of the `named` loadings matches, where naming needed no resampling."""
    if not len(named):
        return np.zeros(0)
    if len(rows.study) < 2 * len(named):
        return np.full(len(named), np.nan)
    rows = _without_specific_factors(posterior, rows)
    axes = average_axes(rows, len(named), Spectrum.of(rows).noise)
    places, _ = match(named, axes.loadings)
    return axes.reliability[places]


def _candidate_axes(rows: SampledRows, most: int, noise: np.ndarray) -> Axes:
    """The `most` axes that the rows allow; or fewer and broader ones, if none of those replicates."""
    count = max(min(most, len(rows.study) // ROWS_FOR_EACH_AXIS), 1)
    axes = average_axes(rows, count, noise)
    while count > 1 and not (axes.reliability > RELIABLE).any():
        count //= 2
        axes = average_axes(rows, count, noise)
    return axes


def in_order(naming: Naming, loadings: np.ndarray) -> Naming:
    """The strongest named factor first, and each mainly positive."""
    count = naming.named
    order = orientation(naming.oblique @ naming.rotation[:count] @ loadings, rotate=False)
    rotation = np.vstack([order @ naming.rotation[:count], naming.rotation[count:]])
    reliability = None if naming.reliability is None else abs(order) @ naming.reliability
    return naming._replace(rotation=rotation, oblique=order @ naming.oblique @ order.T, reliability=reliability)


def _average_noise(posterior: FactorPosterior) -> np.ndarray:
    batch = posterior.batch
    if batch is not None:
        return 1 / np.asarray(batch.variable_precision)
    return 1 / np.average(posterior.estimate["precision"], 0, posterior.gram[:, 0, 0])


def _without_specific_factors(posterior: FactorPosterior, rows: SampledRows) -> SampledRows:
    structure = posterior.structure
    if not any(structure.specific):
        return rows
    scores = predict.score_means(posterior, rows.observations)
    specific = structure.on_all_factors(scores, rows.study)[:, structure.shared :]
    return rows.less(np.asarray(specific) @ posterior.estimate[SPECIFIC])
