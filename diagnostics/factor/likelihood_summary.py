"""What the summary of a factor fit says about its survey weights and its depths."""

import numpy as np

from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.summary import by_study


def likelihood_facts(result: FactorResult) -> dict[str, str]:
    """The lines on the weights and the depths, if the fit has any."""
    facts = {}
    if result.scaling.effective_sizes is not None:
        facts["Weighted"] = f"worth {by_study(result.data.studies, result.scaling.effective_sizes.round(), 'row')}"
    if result.data.schema.depths is not None:
        facts["Depths"] = _depths(result)
    return facts


def _depths(result: FactorResult) -> str:
    data = result.data
    column = data.schema.library_size
    text = "estimated from the counts" if column is None else f"from {str(column)!r}"
    if data.offset is not None and len(data.offset):
        text += f", {np.exp(data.offset.min()):.2g} to {np.exp(data.offset.max()):.2g} times the median"
    if data.transform.name:
        text += "; corrected data are at the median depth"
    return text + ("; library_size=False (--library-size none) ignores depth" if column is None else "")
