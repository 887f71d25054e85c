import json
import subprocess
import sys

import pytest

from tests.model.configs import DENSE, build_test_model

AUTO_CONFIG = {"auto_map": {"AutoConfig": "configuration.Config"}}
REQUIRES_REMOTE_CODE = {"nemotron-nas": True, "made_up": True, "llama": False, "kimi_k2": False}

VLLM_SCRIPT = """
import sys
from vllm.transformers_utils.config import get_config
for directory in sys.argv[1:]:
    try:
        get_config(directory, trust_remote_code=False)
    except (RuntimeError, ValueError) as error:
        print("needs code" if "trust_remote_code" in str(error) else "fails", directory)
"""


@pytest.mark.parametrize(
    ("model_type", "is_required"),
    [*REQUIRES_REMOTE_CODE.items(), ("bailing_hybrid", True), ("chatglm", True)],
)
def test_remote_code_is_required_only_without_usable_builtin_config_class(model_type, is_required):
    assert bool(build_test_model(DENSE | AUTO_CONFIG, model_type=model_type).remote_code) == is_required


def test_remote_code_is_not_required_without_auto_config():
    assert not build_test_model(
        DENSE, model_type="made_up", auto_map={"AutoModel": "modeling.Model"}
    ).remote_code


@pytest.mark.engine
def test_remote_code_matches_vllm(tmp_path):
    for model_type in REQUIRES_REMOTE_CODE:
        (tmp_path / model_type).mkdir()
        config = DENSE | AUTO_CONFIG | {"model_type": model_type}
        (tmp_path / model_type / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-c", VLLM_SCRIPT, *(tmp_path / name for name in REQUIRES_REMOTE_CODE)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    vllm_results = {name: f"needs code {tmp_path / name}\n" in output for name in REQUIRES_REMOTE_CODE}
    assert vllm_results == REQUIRES_REMOTE_CODE
