"""A table as the standardised arrays that the factor engines take."""

from collections.abc import Iterator

import numpy as np

from multistudy.data import Studies
from multistudy.data.census import Shard
from multistudy.data.scaling import Scaling
from multistudy.data.weights import survey_weights
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.screening import weighted
from multistudy.models.base import Observations


def standardised(data: Studies, scaling: Scaling) -> Observations:
    """All the rows of `data` at once. A censored cell counts only if it has been given its limit."""
    x = scaling.standardise(data)
    censored = None if data.censored is None else data.censored[:, scaling.modelled] & ~np.isnan(x)
    return Observations(x, data.study, scaling.covariates(data), censored=censored)


def weighted_source(
    data: Studies, scaling: Scaling, shard: Shard | None = None, precision: np.ndarray | None = None
) -> Source:
    """The training rows with their survey weights, if any, times any `precision` that averages one in each study."""
    source = source_of(data, scaling, shard)
    if data.weight is None:
        return weighted(source, precision)
    worth = survey_weights(data, scaling.informative)
    sizes = np.bincount(data.study, worth * scaling.informative)
    if precision is not None:
        worth = worth * precision
        worth *= (sizes / np.bincount(data.study, worth * scaling.informative))[data.study]
    observed_share = source.counts / source.sizes[:, None]
    return weighted(source._replace(sizes=sizes, counts=observed_share * sizes[:, None]), worth)


def source_of(data: Studies, scaling: Scaling, shard: Shard | None = None) -> Source:
    """The training rows a chunk at a time, so that no standardised copy of the whole is made."""
    shard = shard or Shard()

    def read(part: range) -> Iterator[tuple[int, Observations]]:
        for start, x in data.chunks(part):
            yield start, standardised(data.subset(slice(start, start + len(x)), x), scaling)

    return Source(
        read,
        study=np.where(scaling.informative, data.study, -1),
        counts=(scaling.counts * ~scaling.flat_in(np.arange(len(data.studies))))[:, scaling.modelled],
        sizes=np.bincount(data.study[scaling.informative], minlength=len(data.studies)),
        terms=data.design.shape[1],
        part=range(len(data.study)) if shard.rows is None else shard.rows,
        combine=shard.combine,
        streams=not data.in_memory,
        identified=scaling.identified,
        varies=(~scaling.constant).sum(1) > 0,
        slope=scaling.to_standard(scaling.slope),
    )
