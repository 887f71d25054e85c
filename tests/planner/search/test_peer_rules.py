"""The results of `benchmarks.peer_rules` that do not depend on timing. All throughputs are estimates."""

import pytest

from benchmarks.peer_rules import PEER_RULES, PLANNER_NAME, compare_planners, load_pairs

WORKLOAD, PAIRS = load_pairs()


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: f"{pair['kind']}-{pair['model']}")
def test_plan_is_valid_and_no_slower_than_peer_rules(pair):
    results = compare_planners(pair, WORKLOAD)
    assert not results[PLANNER_NAME].error
    assert results[PLANNER_NAME].tokens_per_s >= max(results[name].tokens_per_s for name in PEER_RULES) - 1e-6


def test_peer_rules_select_layouts_that_their_source_implies():
    (pair,) = (pair for pair in PAIRS if (pair["kind"], pair["model"]) == ("odd", "minimax-m2.5"))
    results = compare_planners(pair, WORKLOAD)
    assert str(results["KAITO"]) == "invalid layout: 1 of TP7 with EP"
    assert str(results["GPUStack"]) == "invalid layout: 1 of TP6"
