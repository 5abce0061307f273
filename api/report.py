"""Any fit's page: what was fitted, whether to trust it, and then its family's figures and tables."""

from collections.abc import Iterator

from multistudy import plots
from multistudy.base import Fit
from multistudy.checking import REPLICATES
from multistudy.data.errors import listing
from multistudy.describing import SAMPLERS
from multistudy.diagnostics.page import Section, render
from multistudy.factor.results import FactorFit


def page(fit: Fit, credit: str) -> str:
    (title, facts, notes), table = fit.describe(), fit.check().reset_index()
    flagged = table[table["flagged"]].groupby("check", sort=False)["study"]
    misfits = "; ".join(
        f"the {name} in {'study' if len(studies) == 1 else 'studies'} {listing(studies)}" for name, studies in flagged
    )
    facts["Model check"] = f"It does not reproduce {misfits}" if misfits else "No clear misfit"
    return render(title, facts, notes, [*fit.sections(), *_trust(fit, bool(misfits))], credit)


def _trust(fit: Fit, misfit: bool) -> Iterator[Section]:
    text = (
        f"The model simulated {REPLICATES} tables like the real one. Each point is one figure of one study, such as "
        "how two variables go together. Where the model fits, the points scatter evenly about the line."
    )
    if misfit and isinstance(fit, FactorFit):
        text += (
            " Misfit in shapes means skew or outliers, which a transform may mend. Misfit in correlations means "
            "factors that are missing, perhaps in just those studies. Large studies show even slight misfit."
        )
    yield Section("Does the model fit?", text, plots.checks(fit))
    if fit.method in SAMPLERS:
        text = "The log-likelihood of each chain's draws. Chains that agree lie on top of one another, with no drift."
    elif isinstance(fit, FactorFit):
        text = "What the engine maximises, after the numbers of factors were settled. It should end level."
    else:
        return
    yield Section("Did the engine converge?", text, plots.objective(fit))
