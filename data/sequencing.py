"""Tables of counts whose depths a fit estimates."""

import numpy as np

from multistudy.data.census import Shard
from multistudy.data.depths import Depths, estimate_depths
from multistudy.data.studies import Studies

FEWEST_FOR_COUNTS = 10  # variables, below which a depth can't be told from a factor
FEWEST_FOR_LOG1P = 50  # variables, from which whole numbers are taken for sequencing counts


def with_estimated_depths(data: Studies, fewest_variables: int, shard: Shard) -> Studies:
    """`data` with each row's depth, if the user has left that open and they are enough variables of whole numbers."""
    schema = data.schema
    is_settled = schema.library_size is not None or schema.depths is not None
    if is_settled or len(data.variables) < fewest_variables:
        return data

    sums = np.zeros((3, len(data.variables)))
    for _, x in data.chunks(shard.rows):
        counts = data.transform.inverse(x)
        fractional = abs(counts - counts.round()) > 1e-9 * (1 + counts)
        sums += np.nansum(counts, 0), (~np.isnan(counts)).sum(0), fractional.sum(0)
    totals, cells, fractions = shard.combine(sums, np.add)
    if fractions.any():
        return data

    profile = totals / cells.clip(1)
    depth = np.zeros(len(data.study))
    for start, x in data.chunks(shard.rows):
        depth[start : start + len(x)] = estimate_depths(data.transform.inverse(x), profile)
    depth = shard.combine(depth, np.add)
    typical = float(np.median(depth))
    return data.at_depths(Depths(typical, profile), np.log(depth / typical))
