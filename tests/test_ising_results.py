"""What users of `MultiIsing` bring, and what they get."""

import pickle
from dataclasses import replace
from functools import cache
from itertools import product

import arviz_stats
import jax
import numpy as np
import pandas as pd
import pytest
from graphs import trees
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import Predictive
from scipy import stats

import multistudy as ms
from multistudy.diagnostics.graph.edges import within_fdr

FRAME, TRUTH = trees(np.random.default_rng(0), 8, 600, [0, 0, 1])
ITEMS = list(FRAME.columns[:-1])


def fit(frame, method=None, likelihood="auto", **roles):
    return ms.fit(ms.MultiIsing(likelihood), ms.Studies(frame, "group", **roles), method)


@cache
def fitted(method=None, likelihood="auto"):
    return fit(FRAME, method, likelihood)


@pytest.mark.parametrize(("method", "likelihood"), list(product(["gibbs", "vi"], ["exact", "pseudo"])))
def test_graphs_links_and_differences_are_found(method, likelihood):
    result = fitted(method, likelihood)
    assert result.converged
    assert f"Likelihood  {likelihood}" in result.summary()
    assert list(result.edges.columns) == ["study", "a", "b", "probability", "coupling", "lower", "upper"]
    # The fit's own probabilities expect a wrong edge or so.
    assert ((result.edges["probability"] > 0.5) != TRUTH.ravel()).sum() <= 2
    assert result.edges["coupling"][TRUTH.ravel()].mean() == pytest.approx(1.5, abs=0.15)
    assert result.relatedness.at[0, 1] > 0.9 > result.relatedness.at[0, 2]
    differences = result.differences.set_index(["study", "other"])["probability"] > 0.5
    assert differences[0, 1].sum() <= 1
    assert differences[1, 2].to_numpy()[TRUTH[1] != TRUTH[2]].all()


def test_pseudo_intervals_are_as_wide_as_exact_ones():
    exact, pseudo = (
        fitted("gibbs", likelihood).selected().eval("upper - lower").mean() for likelihood in ("exact", "pseudo")
    )
    assert pseudo / exact == pytest.approx(1, abs=0.15)


def test_auto_depends_on_the_number_of_items():
    assert [ms.MultiIsing().is_exact((2,) * items) for items in (13, 14)] == [True, False]


@pytest.mark.long
def test_sixteen_items_take_the_exact_likelihood():
    frame, truth = trees(np.random.default_rng(0), 16, 1500, [0])
    assert list(fit(frame, "vi", "exact").selected().index) == list(np.flatnonzero(truth))


@pytest.mark.parametrize("fdr", [0.01, 0.2, 0.5])
def test_false_discovery_rate_is_the_largest_list_within_it(fdr):
    doubt = np.sort(1 - fitted("vi").edges["probability"].to_numpy())
    size = len(fitted("vi").selected(fdr))
    assert doubt[:size].mean() <= fdr < doubt[: size + 1].mean()


@given(st.lists(st.sampled_from([0.0, 0.5, 0.9, 0.97, 1.0]), min_size=1, max_size=12), st.floats(0.01, 0.6))
def test_claims_within_a_false_discovery_rate_keep_ties_together(values, fdr):
    values = np.array(values)
    lists = [values >= least for least in values if (1 - values[values >= least]).mean() <= fdr]
    assert within_fdr(values, fdr).sum() == max(map(sum, lists), default=0)


def test_no_edge_is_told_from_no_evidence():
    frame = pd.concat([trees(np.random.default_rng(1), 8, rows, [0])[0].assign(group=rows) for rows in (6, 5000)])
    result = ms.fit(ms.MultiIsing(linked=False), ms.Studies(frame, "group"))
    verdicts = result.evidence[result.edges["probability"] < 0.5].groupby("study")["verdict"]
    assert (verdicts.get_group(5000) == "absent").mean() > 0.8
    assert not (verdicts.get_group(6) == "absent").any()
    assert result.relatedness.at[6, 5000] == 0


def test_exact_density_sums_to_one_and_sums_out_missing_answers():
    states = pd.DataFrame(list(product([0, 1], repeat=8)), columns=ITEMS).assign(group=2)
    density = fitted("gibbs", "exact").log_density(states)
    assert density.name == "exact_log_density"
    assert np.exp(density).sum() == pytest.approx(1)
    assert fitted("gibbs", "exact").log_density(states.head(1).assign(q7=np.nan)).iloc[0] == pytest.approx(
        np.logaddexp(*density[:2])
    )


def test_pseudo_density_is_the_product_of_conditionals():
    result, rows = fitted("gibbs", "pseudo"), FRAME[FRAME["group"] == 2].head(30)
    # The same draws, scored by the exact likelihood, give each conditional as a ratio.
    exact = ms.GraphFit(replace(result._result, model=ms.MultiIsing("exact"))).log_density
    expected = sum(exact(rows) - exact(rows.assign(**{item: np.nan})) for item in ITEMS)
    assert result.log_density(rows).name == "pseudo_log_density"
    np.testing.assert_allclose(result.log_density(rows), expected, rtol=0.02)  # the two average the draws differently


@pytest.mark.parametrize(
    ("method", "likelihood"), [pytest.param("gibbs", "pseudo", marks=pytest.mark.long), ("vi", "pseudo")]
)
def test_missing_answers_bias_nothing(method, likelihood):
    gone = (np.random.default_rng(0).random(FRAME.shape) < 0.2) & (FRAME.columns != "group")
    gone[0, :-1] = True
    result = fit(FRAME.mask(gone), method, likelihood)
    assert result.edges["coupling"][TRUTH.ravel()].mean() == pytest.approx(
        fitted("gibbs", "exact").selected()["coupling"].mean(), abs=0.12
    )
    assert len(result.log_density()) == len(FRAME)
    assert result.log_density().iloc[0] == pytest.approx(0)


@pytest.mark.parametrize(
    ("no", "yes", "coding"),
    [
        (False, True, None),
        ("No", "yes ", None),
        (-1, 1, None),
        ("-1", "+1", None),
        (2, 1, {1: 1, 2: 0, 9: None}),
        ("None", "Some", {"none": 0, "some": 1}),
    ],
)
def test_codings_read_alike(tmp_path, no, yes, coding):
    frame = FRAME.assign(**{item: FRAME[item].map({0: no, 1: yes}) for item in ITEMS})
    result = fit(frame, "vi", coding=coding)
    pd.testing.assert_frame_equal(result.edges, fitted("vi").edges)
    np.testing.assert_allclose(result.log_density(frame.head(1)), fitted("vi").log_density().head(1))
    assert result.coding.at["q0", 0] in (str(no).lower(), "0")
    frame.to_csv(tmp_path / "survey.csv", index=False)
    np.testing.assert_array_equal(ms.read(tmp_path / "survey.csv", "group", coding=coding).x.clip(0), FRAME[ITEMS])


def test_one_item_can_have_its_own_coding():
    data = ms.Studies(FRAME.head(3).assign(q1=[1, 2, 9]), "group", coding={"Q1": {1: 1, 2: 0, 9: None}})
    np.testing.assert_array_equal(data.x[:, :2], np.c_[FRAME["q0"][:3], [1, 0, np.nan]])


def test_reversing_an_item_reverses_its_couplings():
    edges, flipped = fitted("vi").edges, fit(FRAME.assign(q0=1 - FRAME["q0"]), "vi").edges
    np.testing.assert_allclose(flipped["probability"], edges["probability"], atol=1e-6)
    np.testing.assert_allclose(flipped["coupling"] * np.where(edges["a"] == "q0", -1, 1), edges["coupling"], atol=0.05)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME.assign(q1=FRAME["q1"] + 1), {}, "'q1'. The first has 1, 2.*coding"),
        (FRAME.assign(q2=FRAME["q1"] + FRAME["q2"] - 1), {}, "has -1, 0, 1"),
        (FRAME.assign(q3=FRAME["q3"].mask(FRAME.index == 5, 9)), {}, "has 0, 1, 9"),
        (FRAME.assign(q3=FRAME["q3"].map({0: "no", 1: "yes"}).mask(FRAME.index == 5, "maybe")), {}, "'q3'.*coding"),
        (FRAME, {"coding": {1: 1, 2: 0}}, "not among the answers '1', '2': '0' in row"),
        (FRAME, {"coding": {0: "no"}}, "to a number or None"),
        (FRAME, {"transform": "log1p"}, "Leave out the transform"),
        (FRAME, {"variables": "q0"}, "2 to 500 items"),
        (FRAME.assign(group=FRAME.index % 13), {}, "at most 12 groups"),
        (pd.DataFrame(np.eye(200)).assign(group=np.arange(200) % 12), {}, "at most 181 items, not 200"),
        (pd.DataFrame(np.eye(64)).assign(group=0), {"method": "nuts"}, "63 items, not 64"),
        (FRAME.assign(q4=np.nan), {}, "no answers: 'q4'"),
        (pd.DataFrame(np.eye(21)).assign(group=0), {"likelihood": "exact"}, "at most 20 items"),
        (
            FRAME.mask(FRAME.index.to_numpy()[:, None] == np.arange(9) * 5000),
            {"likelihood": "pseudo", "method": "nuts"},
            "needs the exact",
        ),
    ],
)
def test_faults_are_named(frame, options, message):
    with pytest.raises(ms.DataError, match=message):
        fit(frame, **options)


@pytest.mark.parametrize(
    "likelihood", [pytest.param("exact", marks=pytest.mark.long), pytest.param("pseudo", marks=pytest.mark.ci)]
)
@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
def test_unendorsed_and_identical_items_are_finite_and_flagged(likelihood):
    frame = FRAME.assign(q0=FRAME["q0"].where(FRAME["group"] > 0, 0), q7=FRAME["q6"])
    result = ms.fit(ms.MultiIsing(likelihood), ms.Studies(frame, "group"), draws=100)
    assert np.isfinite(result.edges.iloc[:, 3:].to_numpy()).all()
    expected = result.edges.eval("(study == 0 and a == 'q0') or b in ['q6', 'q7']")
    assert list(result.evidence["verdict"] == "prior") == list(expected)
    assert "rest on the prior" in result.summary()


def test_items_that_barely_overlap_are_not_taken_for_copies():
    frame = FRAME.assign(q0=FRAME["q0"].where(FRAME.index % 2 == 0), q1=FRAME["q1"].where(FRAME.index % 2 == 1))
    frame.loc[[0, 1], ["q0", "q1"]] = [[0, 0], [1, 1]]
    result = fit(frame, "vi")
    assert list(result.evidence["verdict"] == "prior") == list(result.edges.eval("a == 'q0' and b == 'q1'"))


def test_a_follow_up_item_is_no_evidence_of_an_edge():
    result = fit(FRAME.assign(q5=FRAME["q5"] * FRAME["q2"]), "vi")  # q5 is asked only after a yes to q2
    forced = result.edges.eval("a == 'q2' and b == 'q5'")
    assert list(result.evidence["verdict"] == "prior") == list(forced)
    assert not forced[result.selected().index].any()
    assert not forced[result.selected(0.2).index].any()
    assert "No row has 'q2 = 0 with q5 = 1'." in " ".join(result.summary().split())


def test_a_summary_lists_only_a_few_labels():
    words = {item: {f"no{item}": 0, f"yes{item}": 1} for item in ITEMS}
    frame = FRAME.assign(**{item: np.where(FRAME["q0"], f"yes{item}", f"no{item}") for item in ITEMS})
    result = fit(frame, "vi", coding=words)
    assert (result.evidence["verdict"] == "prior").sum() == 84
    assert "and 79 more" in " ".join(result.summary().split())


def test_twelve_groups():
    frame, truth = trees(np.random.default_rng(0), 5, 200, [0] * 12)
    assert list(fit(frame, "vi").selected().index) == list(np.flatnonzero(truth))


def test_idata():
    result = fitted("gibbs", "exact")
    coupling = result.idata.posterior["coupling"]
    assert coupling.dims == ("chain", "draw", "study", "edge")
    assert coupling.sel(study=2, edge="q0 – q3").mean() == pytest.approx(
        result.edges.set_index(["study", "a", "b"]).at[(2, "q0", "q3"), "coupling"]
    )
    assert arviz_stats.summary(result.idata, var_names=["main", "lean"])["r_hat"].astype(float).max() < 1.1


def test_numpyro_predicts_from_the_draws():
    result = fitted("gibbs", "exact")
    draws = {name: values[:, :5] for name, values in result.draws.items()}
    predictive = Predictive(result.model.program, draws, batch_ndims=2, return_sites=["z", "coupling"])
    sites = jax.jit(lambda key: predictive(key, **result.arguments | {"z": None}))(jax.random.key(0))
    np.testing.assert_allclose(sites["coupling"], draws["coupling"], rtol=1e-5)
    np.testing.assert_allclose(sites["z"].mean((0, 1, 2)), FRAME.groupby("group").mean(), atol=0.05)


def test_log_prior_is_that_of_the_top_level_sites():
    tree = fitted("gibbs", "exact").idata
    expected = stats.norm.logpdf(tree.posterior["main"], 0, 3).sum((2, 3))
    np.testing.assert_allclose(tree.log_prior["main"], expected)
    np.testing.assert_allclose(tree.log_prior["lean"], stats.norm.logpdf(tree.posterior["lean"]))


def test_a_guide_can_be_pickled():
    assert callable(pickle.loads(pickle.dumps(fitted("vi").guide)))


def test_the_commands_tables():
    tables = fitted("vi")._tables()
    assert list(tables) == ["edges", "relatedness", "differences", "different", "network_differences", "centrality"]
    assert list(tables["edges"].reset_index().columns) == [*fitted("vi").edges.columns, "bayes_factor", "verdict"]
