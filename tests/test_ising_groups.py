"""Networks that share their couplings: their differences, centrality, sensitivity to the prior, and figures."""

from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from differences import answers, as_table, roll_calls
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg

import multistudy as ms
from multistudy.diagnostics.graph.differences import established
from multistudy.diagnostics.graph.figures import _panels
from multistudy.diagnostics.graph.layout import lay_out

# The shapes are those of test_ising_results, so that the two share their compiled code.
FIRST, SECOND = np.triu_indices(8, 1)
RING = np.where((SECOND - FIRST == 1) | (SECOND - FIRST == 7), 0.8, 0.0)


def fit(couplings, seed=0, **keywords):
    rng = np.random.default_rng(seed)
    return ms.fit(
        ms.MultiIsing(**keywords), ms.Studies(as_table([answers(rng, own, 600) for own in couplings]), "group")
    )


@cache
def changed():
    """The last group has a stronger first edge, and a second one of its own."""
    return fit([RING, RING, RING + np.r_[1.2, -1.2, np.zeros(26)]])


def test_equal_networks_share_their_sizes_and_show_no_difference():
    result = fit([RING] * 3)
    edges = result.edges[np.tile(RING, 3) != 0]
    # One group's 600 rows give a standard error of 0.17, and so an interval 0.56 wide.
    assert edges.eval("upper - lower").mean() < 0.56 * 0.7
    assert result.different().empty
    assert (result.network_differences["probability_differs"] < 0.95).all()
    assert "No difference is established" in result._sections()[2].text


def test_differences_in_size_and_in_presence_are_found():
    result = changed()
    assert list(result.differences.columns[4:]) == [
        "probability",
        "difference",
        "lower",
        "upper",
        "probability_differs",
    ]
    assert (result.differences.eval("probability_differs >= probability")).all()
    found = result.different()
    assert found[["study", "other", "a", "b"]].to_numpy().tolist() == [
        [study, 2, "q0", b] for study in (0, 1) for b in ("q1", "q2")
    ]
    assert (found.query("b == 'q1'")["probability"] == 0).all()
    assert list(result.evidence.query("a == 'q0' and b == 'q2'")["verdict"] == "present") == [False, False, True]
    assert list(result.network_differences["probability_differs"] > 0.95) == [False, True, True]
    assert len(result._sections()[2].table) == 4
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.different(5)


def test_sure_differences_carry_no_doubtful_one_in():
    table = changed().differences.assign(probability_differs=np.r_[0.75, 0.85, np.ones(82)])
    assert list(established(changed()._result, table, 0.05).index) == list(range(1, 84))
    assert len(established(changed()._result, table, 0.1)) == 84


@pytest.mark.ci
def test_a_group_with_reversed_items_stands_apart():
    result = fit([RING, RING, RING * np.where((FIRST + SECOND) % 2, -1, 1)])
    distance = result.network_differences["distance"]
    assert distance[0] < 0.1
    assert (distance[1:] > 0.9).all()
    assert "Different 0 and 2" in " ".join(result.summary().split()).replace("1 and 2", "0 and 2")


@pytest.mark.ci
def test_independent_items_have_no_edges():
    assert fit([0 * RING] * 3).selected().empty


def test_centrality_sums_the_couplings():
    table = changed().centrality().query("study == 2 and item == 'q0'").set_index("measure")
    own = changed().draws["coupling"][:, :, 2, :7]
    assert table.at["strength", "estimate"] == pytest.approx(abs(own).sum(-1).mean())
    assert table.at["expected_influence", "estimate"] == pytest.approx(own.sum(-1).mean())
    assert table.at["strength", "lower"] == pytest.approx(np.quantile(abs(own).sum(-1), 0.05), abs=0.02)


def test_predictability_is_the_share_of_variance_explained():
    table = changed().centrality().query("study == 0 and measure == 'predictability'")
    # An item of the ring has log odds of ±0.8 where its neighbours agree, and otherwise 0.
    agree = (1 + np.tanh(0.2) ** 2) / 2
    assert table["estimate"].mean() == pytest.approx(agree * np.tanh(0.4) ** 2, abs=0.015)


def test_verdicts_under_other_priors():
    result = ms.fit(ms.MultiIsing(), changed().data, "vi")
    table = result.sensitivity({"same": ms.GraphPrior(), "narrow": ms.GraphPrior(slab_variance=0.01, lean_variance=0)})
    assert list(table["fitted"]) == list(table["same"]) == list(result.evidence["verdict"])
    assert (table["fitted"] == "absent").sum() > 40 > (table["narrow"] == "absent").sum()
    assert list(table["stable"]) == list(table["fitted"] == table["narrow"])
    with pytest.raises(ValueError, match="GraphPriors by name"):
        result.sensitivity({"stable": ms.GraphPrior()})


@pytest.mark.long
def test_strong_edges_are_present_under_every_usual_prior():
    table = changed().sensitivity()
    assert list(table.columns[3:]) == [
        "fitted",
        "narrow slab",
        "wide slab",
        "few edges",
        "many edges",
        "plain",
        "stable",
    ]
    assert table["stable"][:28][RING != 0].mean() > 0.8


def test_the_published_prior_unlinked_groups_and_vi_are_plain():
    assert ms.MultiIsing(prior=ms.GraphPrior.published()).plain
    assert ms.MultiIsing(linked=False).plain
    result = ms.fit(ms.MultiIsing(), changed().data, "vi")
    assert result.model == ms.MultiIsing(plain=True)
    assert "'vi' fits the plain model" in result.summary()
    assert list(result.differences["probability_differs"]) == list(result.differences["probability"])


@pytest.mark.long
@pytest.mark.parametrize("likelihood", ["exact", "pseudo"])
def test_near_duplicate_items_with_missing_answers_converge(likelihood):
    result = ms.fit(ms.MultiIsing(likelihood), ms.Studies(roll_calls(np.random.default_rng(0), 8), "group"))
    assert result.converged
    assert (result.edges.query("(a == 'q0' and b == 'q1') or (a == 'q2' and b == 'q3')")["coupling"] > 4).all()


@settings(max_examples=4)
@given(items=st.integers(2, 45), length=st.integers(1, 40), seed=st.integers(0, 1000))
def test_no_labels_overlap(items, length, seed):
    rng = np.random.default_rng(seed)
    names = pd.Index([f"{i} {'W' * rng.integers(length)}" for i in range(items)])
    edges = pd.DataFrame(combinations(names, 2), columns=["a", "b"]).sample(frac=0.3, random_state=seed)
    edges["coupling"] = rng.standard_t(2, len(edges))
    figure = _panels({"one": edges}, lay_out(edges, names), "coupling")
    FigureCanvasAgg(figure).draw()
    boxes = [text.get_bbox_patch().get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) == items
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert (figure.axes[0].bbox.size / figure.dpi > 4).all()
