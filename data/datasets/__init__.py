"""Small real data sets. `CREDITS.md`, beside them, has their sources and licences."""

from pathlib import Path

from multistudy.data.io.files import read
from multistudy.data.studies import Studies

BLADDER_CREDIT = (
    "Data: Dyrskjøt et al. (2004), Cancer Research 64:4040, from Jeffrey T. Leek's Bioconductor "
    "package bladderbatch 1.36.0 (Artistic License 2.0)."
)


def bladder() -> Studies:
    """57 bladder samples in 5 batches: the 500 most variable probes, with cancer status as the covariate.

    Returns
    -------
    Studies
        Log expression, with the study column `batch` and the covariate `cancer`. `BLADDER_CREDIT` names its source.

    Examples
    --------
    >>> import multistudy as ms
    >>> data = ms.datasets.bladder()
    >>> data
    Studies(5 studies, 57 rows, 500 variables, 1 covariate)
    >>> data.sizes.tolist()
    [11, 18, 4, 5, 19]
    """
    return read(Path(__file__).with_name("bladder.csv.gz"), study="batch", covariates=["cancer"], id="sample")
