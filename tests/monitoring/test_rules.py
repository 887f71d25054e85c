"""Static checks of the Prometheus rules and the dashboards."""

import json
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from generators.dashboards import render_dashboards
from generators.files import RULES
from generators.rules import build_rule_file
from tests.monitoring.prometheus import run_promtool
from tests.sandbox.processes import REPOSITORY

RULE_TEST_FILE = Path(__file__).with_name("rules_test.yaml")


def test_rules_pass_promtool_checks_and_unit_tests():
    run_promtool("check", "rules", REPOSITORY / RULES)
    run_promtool("test", "rules", RULE_TEST_FILE)


def test_every_alert_has_firing_test_case_and_documentation():
    checks = [
        check
        for case in yaml.safe_load(RULE_TEST_FILE.read_text())["tests"]
        for check in case["alert_rule_test"]
    ]
    alerts = {rule["alert"] for rule in build_rule_file()["groups"][0]["rules"] if "alert" in rule}
    assert alerts == {check["alertname"] for check in checks if check.get("exp_alerts")}
    page = (REPOSITORY / "docs/reference/metrics.md").read_text()
    assert [alert for alert in alerts if f"`{alert}`" not in page] == []


@pytest.mark.parametrize("dashboard_json", render_dashboards().values(), ids=render_dashboards())
def test_panels_do_not_overlap_and_have_unique_ids(dashboard_json):
    panels = json.loads(dashboard_json)["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        {(position["x"] + x, position["y"] + y) for x in range(position["w"]) for y in range(position["h"])}
        for position in (panel["gridPos"] for panel in panels)
    ]
    assert all(x < 24 for panel_cells in cells for x, _ in panel_cells)
    assert not any(first & second for first, second in combinations(cells, 2))
    for panel in panels:
        ref_ids = [target["refId"] for target in panel.get("targets", ())]
        assert all(ref_ids)
        assert len(set(ref_ids)) == len(ref_ids)
