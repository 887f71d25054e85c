import subprocess
import sys
from types import SimpleNamespace

import pytest

import shardwright as sw
from tests.oracle.__main__ import iter_disagreements
from tests.oracle.meta_builder import BuildResult
from tests.oracle.random_configs import write_random_configs


@pytest.mark.engine
def test_verdicts_agree_with_vllm_on_random_configs():
    command = [sys.executable, "-m", "tests.oracle", "--shapes", "10", "--sample", "3", "--seed", "1"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "30 cases" in process.stdout
    assert "'native'" in process.stdout
    assert "'mitigated'" in process.stdout


@pytest.mark.parametrize(
    ("tp_size", "result", "kinds"),
    [
        (1, BuildResult(None, "no"), ["false-acceptance"]),
        (1, BuildResult(1), ["bytes"]),
        (11, BuildResult(None, "no"), ["remedy"]),
        (11, BuildResult(1), ["false-rejection", "bytes"]),
    ],
)
def test_iter_disagreements_reports_each_kind(tmp_path, tp_size, result, kinds):
    [directory] = write_random_configs(tmp_path, 1, seed=0)
    layout = sw.Layout(tensor=tp_size)
    mitigations = sw.PlanRequest.model_validate({"mitigations": {"maxOverheadPercent": 1000}}).mitigations
    verdict = sw.check(sw.load_model(str(directory)), layout, gpu="H100", mitigations=mitigations)
    builder = SimpleNamespace(build_model=lambda *_: result)
    assert [kind for kind, _ in iter_disagreements(builder, directory, layout, verdict, False)] == kinds
