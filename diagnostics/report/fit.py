"""Any fit's page: what was fitted, its family's figures and tables, and whether to trust them."""

from collections.abc import Iterator, Sequence

from multistudy.data.errors import listing
from multistudy.diagnostics import figures
from multistudy.diagnostics.checks import CONTINUOUS, REPLICATES, Checks
from multistudy.diagnostics.report.page import Section, render
from multistudy.diagnostics.result import Result
from multistudy.diagnostics.summary import Description
from multistudy.inference.options import SAMPLERS

CHECK_TITLE = "Does the model fit?"


def fit_page(result: Result, description: Description, checks: Checks, sections: Sequence[Section], credit: str) -> str:
    """The page as HTML."""
    table = checks.table.reset_index()
    flagged = table[table["flagged"]]
    misfits = "; ".join(
        f"the {name} in {'study' if len(studies) == 1 else 'studies'} {listing(studies)}"
        for name, studies in flagged.groupby("check", sort=False)["study"]
    )
    facts = description.facts | {"Model check": "Some misfit: see below" if misfits else "No clear misfit"}
    failed = [f"The model does not reproduce {misfits}. See “{CHECK_TITLE}”."] if misfits else []
    trust = [_model_check(result, checks, any(flagged["check"].isin(CONTINUOUS))), *_convergence(result)]
    return render(description.title, facts, [*failed, *description.notes], [*sections, *trust], credit)


def _model_check(result: Result, checks: Checks, continuous_misfit: bool) -> Section:
    text = (
        f"The model simulated {REPLICATES} tables like the real one. Each point is one figure of one study, such as "
        "how two variables go together. Where the model fits, the points scatter evenly about the line."
    )
    if continuous_misfit:
        text += (
            " Misfit in shapes means skew or outliers, which a transform may mend. Misfit in correlations means "
            "factors that are missing, perhaps in just those studies. Large studies show even slight misfit."
        )
    return Section(CHECK_TITLE, text, figures.agreement(checks, result.data.studies))


def _convergence(result: Result) -> Iterator[Section]:
    if result.method in SAMPLERS:
        text = "The log-likelihood of each chain's draws. Chains that agree lie on top of one another, with no drift."
    elif figures.has_objective(result):
        text = "What the engine maximises, after the numbers of factors were settled. It should end level."
    else:
        return
    yield Section("Did the engine converge?", text, figures.objective(result))
