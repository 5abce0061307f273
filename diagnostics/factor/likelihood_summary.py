"""What the summary of a factor fit says about its survey weights."""

from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.summary import by_study


def likelihood_facts(result: FactorResult) -> dict[str, str]:
    """The line on the weights, if the fit has any."""
    facts = {}
    if result.scaling.effective_sizes is not None:
        facts["Weighted"] = f"worth {by_study(result.data.studies, result.scaling.effective_sizes.round(), 'row')}"
    return facts
