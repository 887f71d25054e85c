"""The limits on the patterns in an untrusted quantization config."""

import resource
import subprocess
import sys

import pytest

import shardwright as sw
from shardwright.model.layers import MLP
from shardwright.model.quantization import module_matcher
from shardwright.utils.units import MIB
from tests.model.checkpoints import write_checkpoint
from tests.model.configs import DENSE, GPTQ, INT4, NVFP4, build_test_model

MEMORY_LIMIT_BYTES = 512 * MIB
BACKTRACKING_PATTERN = r"(.*)" * 10 + r"\1\5[xz]"
LOAD_MODEL_SCRIPT = """import sys, shardwright as sw
try:
    print("layers:", len(sw.load_model(sys.argv[1]).layers))
except sw.InputError as error:
    print(error)"""


def build_ignore_config(*patterns):
    return INT4 | {"ignore": [f"re:{pattern}" for pattern in patterns]}


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


@pytest.mark.parametrize(
    ("patterns", "expected_output"),
    [
        ([rf"\w{{150}}{index}" for index in range(260)], "layers: 4"),
        ([r"\R{25000}"] * 2, "layers: 4"),
        ([r"\R{25000}"] * 2048, "over the limit of 500,000"),
        (["((a{1000}){1000}){1000}"], "over the limit of 500,000"),
        (["(" * 25 + "a" + ")+" * 25], "over the limit of 500,000"),
        (["a{" + "0" * 20 + "4000000000}"], "over the limit of 500,000"),
        (["(a{9000}", "){9000}"], "not a valid regular expression"),
        (["(?x)(a{1 000 000}) {1 000}"], "not supported"),
        (["(?fi)[\x01-\uffff]{25000}"], "not supported"),
        (["(?R)x"], "not supported"),
    ],
    ids=lambda value: value[0][:16] if isinstance(value, list) else "",
)
def test_load_model_stays_within_memory_limit(tmp_path, patterns, expected_output):
    write_checkpoint(tmp_path, DENSE | {"quantization_config": build_ignore_config(*patterns)})
    command = [sys.executable, "-c", LOAD_MODEL_SCRIPT, tmp_path]
    assert expected_output in subprocess.check_output(command, text=True, preexec_fn=limit_memory)


def test_regex_matcher_times_out_on_catastrophic_backtracking(monkeypatch):
    monkeypatch.setattr(module_matcher, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(sw.InputError, match=r"quantization_config\.ignore .* timeout of 0\.2 s"):
        build_test_model(DENSE, build_ignore_config(BACKTRACKING_PATTERN))


@pytest.mark.parametrize(
    "quantization",
    [build_ignore_config("a"), GPTQ | {"dynamic": {"-:a": {}}}, NVFP4 | {"ignore": ["*a*"]}],
    ids=["compressed-tensors", "gptq", "modelopt"],
)
def test_deadline_is_shared_by_all_modules_of_a_config(monkeypatch, quantization):
    ticks = iter(range(10**6))  # each reading of the clock adds one second
    monkeypatch.setattr(module_matcher.time, "thread_time", lambda: next(ticks))
    with pytest.raises(sw.InputError, match=r"config\.json: .* exceeded the timeout of 10 s"):
        build_test_model(DENSE, quantization)


def test_length_limit_is_shared_by_all_lists_of_a_config():
    group = INT4["config_groups"]["group_0"] | {"targets": ["Linear", "re:a{40000}"]}
    assert build_test_model(DENSE, INT4 | {"config_groups": {"a": group}}).quantized_formats
    with pytest.raises(sw.InputError, match=r"config_groups\.b\.targets .* over the limit"):
        build_test_model(DENSE, INT4 | {"config_groups": {"a": group, "b": group}})


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (build_ignore_config(*["a"] * 2049), "has 2,049 patterns; the limit is 2,048"),
        (build_ignore_config("a" * 16_385), "the limit is 16,384"),
        (NVFP4 | {"ignore": ["*a" * 8193]}, "the limit is 16,384"),
    ],
    ids=["count", "regex length", "glob length"],
)
def test_matchers_reject_oversized_lists_and_patterns(quantization, message):
    with pytest.raises(sw.InputError, match=message):
        build_test_model(DENSE, quantization)


@pytest.mark.parametrize(
    ("patterns", "expected_quantized"),
    [
        (["(x)", r".*ml(p)\.u\1_proj"], {"gate_proj", "down_proj"}),
        (["(?i).*DOWN_PROJ", ".*GATE_PROJ"], {"gate_proj", "up_proj"}),
        (["x", "down_proj"], {"gate_proj", "up_proj", "down_proj"}),
    ],
    ids=["backreference", "inline flag", "anchored at start"],
)
def test_regex_matcher_keeps_patterns_of_one_list_independent(patterns, expected_quantized):
    (mlp,) = build_test_model(DENSE, build_ignore_config(*patterns)).get_sublayers(MLP)
    assert set(dict(mlp.formats)) == expected_quantized
