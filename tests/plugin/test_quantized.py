"""Padding moves quantized values and never changes them."""

from importlib import import_module

import pytest

from tests.engine.fork_server import EngineFailure

pytestmark = pytest.mark.engine

FORMATS = (
    "awq", "compressed-fp8-block", "compressed-fp8-channel", "compressed-int4", "compressed-int4-asymmetric",
    "compressed-int8", "compressed-int8-channel", "compressed-mxfp4", "compressed-nvfp4", "fp8-block",
    "fp8-tensor", "gptq-4", "gptq-8", "gptq-channel", "modelopt-fp8", "modelopt-nvfp4",
)  # fmt: skip
LOADED_BY_DEFAULT = {"awq", "fp8-block", "gptq-channel", "modelopt-nvfp4"}
ROUNDING_TOLERANCE = 1e-5


def import_formats():
    """Import the module on demand, so that only the forks import vLLM."""
    return import_module("tests.plugin.quantized")


def import_loading():
    return import_module("tests.plugin.quantized_loading")


def compute_padding_error(name, inject_fault=lambda: None):
    inject_fault()
    return import_formats().compute_padding_error(import_formats().FORMATS[name])


def fill_with_zero_bits():
    from shardwright.plugin.weights import quantization

    quantization.ZERO_WORDS.update(dict.fromkeys(quantization.ZERO_WORDS, 2**32))


def append_scales_without_reordering():
    from shardwright.plugin.axis import Axis
    from shardwright.plugin.weights import quantization

    quantization.get_block_axis = lambda axis, size: Axis.padded(axis.before // size, axis.after // size)


def test_format_list_is_complete(engines):
    assert engines.call_in_fork(lambda: tuple(sorted(import_formats().FORMATS))) == FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_padded_layer_dequantizes_to_padded_weights(engines, name):
    assert engines.call_in_fork(compute_padding_error, name) == 0


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("fp8-tensor", "modelopt-fp8")])
def test_misplaced_scales_are_detected(engines, name):
    assert engines.call_in_fork(compute_padding_error, name, append_scales_without_reordering) > 0.1


@pytest.mark.parametrize("name", ["gptq-channel", "compressed-int8-channel"])
def test_zero_bit_fill_is_detected_under_shared_scale(engines, name):
    assert engines.call_in_fork(compute_padding_error, name, fill_with_zero_bits) > 1


@pytest.mark.parametrize("name", ["fp8-block", "gptq-4", "awq", "compressed-int4-asymmetric"])
def test_padding_rejects_mixed_groups(engines, name):
    with pytest.raises(EngineFailure, match=r"PluginError: .* (would mix|would split)"):
        engines.call_in_fork(lambda: import_formats().pad_inside_group(import_formats().FORMATS[name]))


def test_padding_rejects_inputs_under_asymmetric_zero_point(engines):
    with pytest.raises(EngineFailure, match="PluginError: inputs cannot be added to asymmetric weights"):
        engines.call_in_fork(lambda: import_formats().compute_padding_error(import_formats().AwqFormat(-1)))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in LOADED_BY_DEFAULT else pytest.mark.slow) for name in FORMATS],
)
def test_loaded_shards_compute_unpadded_function(h100_engines, tmp_path, name):
    errors = h100_engines.call_in_fork(lambda: import_loading().compute_block_errors(tmp_path, name))
    assert max(errors.values()) < ROUNDING_TOLERANCE, errors


def test_gpt_oss_shards_compute_unpadded_function(h100_engines, tmp_path):
    assert (
        h100_engines.call_in_fork(lambda: import_loading().compute_gpt_oss_error(tmp_path))
        < ROUNDING_TOLERANCE
    )


def test_misplaced_scales_are_detected_in_loaded_shards(h100_engines, tmp_path):
    def compute_errors_with_fault():
        append_scales_without_reordering()
        return import_loading().compute_block_errors(tmp_path, "fp8-block")

    assert h100_engines.call_in_fork(compute_errors_with_fault)["attention"] > 0.01
