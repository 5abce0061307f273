"""Small real data sets. `CREDITS.md`, beside them, has their sources and licences."""

from pathlib import Path

from multistudy.data.files import read
from multistudy.data.studies import Studies

BLADDER_CREDIT = (
    "Data: Dyrskjøt et al. (2004), Cancer Research 64:4040, from Jeffrey T. Leek's Bioconductor "
    "package bladderbatch 1.36.0 (Artistic License 2.0)."
)


def bladder() -> Studies:
    """57 bladder samples in 5 batches: the 500 most variable probes, with cancer status as the covariate."""
    return read(Path(__file__).with_name("bladder.csv.gz"), study="batch", covariates=["cancer"], id="sample")
