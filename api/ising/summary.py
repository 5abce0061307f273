"""A fit of Ising graphs in words."""

from itertools import combinations

from multistudy.data.errors import count, listing
from multistudy.data.notes import dropped_notes
from multistudy.describing import ENGINES, Description, by_study, convergence, engine_notes
from multistudy.ising.results import GraphFit


def describe(fit: GraphFit) -> Description:
    data, posterior = fit.data, fit.posterior
    verdicts, power = fit.evidence["verdict"].value_counts(), posterior.answers.power
    codings = fit.coding.groupby([0, 1], sort=False).size().items()
    facts = {
        "Data": f"{count(len(data.x), 'row')} × {count(len(data.variables), 'item')}",
        "Groups": by_study(data, data.sizes.tolist(), "row"),
        "Coding": "; ".join(f"{pair[0]} is no and {pair[1]} is yes in {count(n, 'item')}" for pair, n in codings),  # type: ignore[index]
        "Likelihood": "exact"
        if posterior.exact
        else f"pseudo, raised to the power {power.min():.2f} to {power.max():.2f}",
        "Method": f"{ENGINES[fit.method]}, seed {fit.options.seed}",
        "Converged": convergence(fit, posterior.iterations, posterior.mixing),
        "Selected": by_study(data, (posterior.probability > 0.5).sum(1).tolist(), "edge"),
        "Evidence": ", ".join(f"{verdicts.get(name, 0):,} {name}" for name in ("present", "absent", "undecided")),
    }
    if fit.model.linked and len(data.studies) > 1:
        links = zip(combinations(data.studies, 2), posterior.linked, strict=True)
        pairs = [f"{a} and {b} ({probability:.2f})" for (a, b), probability in links if probability > 0.9]
        facts["Related"] = ", ".join(pairs[:10]) + ", …" * (len(pairs) > 10) or "no pair with probability above 0.9"
    return Description("Multiple Ising graphs", facts, _notes(fit) + dropped_notes(data))


def _notes(fit: GraphFit) -> list[str]:
    posterior = fit.posterior
    notes = engine_notes(fit, posterior.diverging)
    if fit.method == "vi":
        notes.append(
            "Variational intervals are too narrow, and probabilities too sure. Use 'gibbs' for those you report."
        )
    if posterior.answers.missing is not None:
        way = "summed out" if fit.method == "nuts" else "imputed"
        notes.append(
            f"{count(int(posterior.answers.missing.sum()), 'missing answer is', 'missing answers are')} {way}."
        )
    if fit.unsupported.any():
        flagged = fit.edges[fit.unsupported.ravel()].sort_values("probability", ascending=False)
        names = listing(f"{a} – {b} in {study}" for study, a, b in flagged[["study", "a", "b"]].to_numpy())
        notes.append(
            f"These edges rest on the prior, as an item is unanswered, never varies or copies another: {names}."
        )
    return notes
