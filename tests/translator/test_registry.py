"""Third-party constraints, registered by a call or through an entry point."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.translator.patch import Mitigations
from shardwright.translator.registry import Cost, Fix, Violation
from tests.model.checkpoints import write_checkpoint
from tests.model.configs import DENSE, build_test_model

NOVEL = DENSE | {"architectures": ["NovelForCausalLM"]}
TP4 = sw.Layout(tensor=4)
DOCS = Path(__file__).parents[2] / "docs" / "reference" / "constraints.md"


def check_max_tp_size(context):
    if context.tensor > 2:

        def estimate_cost(context):
            return Cost(time_factor=1 + context.tensor * context.batch / context.capability / 10)

        yield Violation(
            "two-ranks",
            f"TP {context.tensor} exceeds 2",
            (Fix("my-norm", "plugin", "a test remedy", cost=estimate_cost),),
        )


@pytest.mark.parametrize(
    "register",
    [
        lambda: sw.translate(["NovelForCausalLM"])(check_max_tp_size),
        lambda: sw.register_constraints("NovelForCausalLM", check_max_tp_size, check_max_tp_size),
    ],
)
def test_registered_constraint_supplies_remedy_and_cost(register):
    model = build_test_model(NOVEL)
    assert sw.check(model, TP4, "H100").status == "native"
    register()
    verdict = sw.check(model, TP4, "H100", batch=9)
    assert ([remedy.name for remedy in verdict.patch.remedies], verdict.overhead_percent) == (["my-norm"], 4)
    assert sw.check(build_test_model(DENSE), TP4, "H100").status == "native"
    refused = sw.check(model, TP4, "H100", mitigations=Mitigations(policy="flagsOnly"))
    assert (refused.status, refused.nearest[0]) == ("refused", sw.Layout(tensor=2, pipeline=2))


def run_check_with_package(tmp_path, module):
    (tmp_path / "novel_rules.py").write_text(module)
    dist_info = tmp_path / "novel-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: novel\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[shardwright.constraints]\nnovel = novel_rules\n")
    write_checkpoint(tmp_path / "model", NOVEL)
    command = [sys.executable, "-m", "shardwright", "check", tmp_path / "model", "--gpu", "H100", "--tp", "8"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_entry_point_import_error_fails_check(tmp_path):
    result = run_check_with_package(tmp_path, "import no_such_module")
    assert result.returncode == 2
    assert "novel_rules" in result.stderr


def test_docs_list_every_constraint_and_remedy():
    directory = Path(sw.__file__).parent / "translator"
    source = "".join(path.read_text() for path in directory.rglob("*.py"))
    names = set(
        re.findall(r'(?:Violation|Fix)\(\s*"([a-z-]+)"', source)
        + re.findall(r'"((?:pad|pair)-[a-z-]+)"', source)
    )
    assert len(names) > 35
    assert {name for name in names if f"`{name}`" not in DOCS.read_text()} == set()
