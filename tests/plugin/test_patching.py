"""The plugin accepts a vLLM patch release whose patch targets are unchanged, and rejects everything else."""

import inspect
import json
from functools import partial
from pathlib import Path

import pytest

from shardwright.plugin import patching
from shardwright.plugin.errors import PluginError
from shardwright.plugin.hooks.config import install_config_hooks
from shardwright.plugin.patch_loader import parse_patch
from shardwright.translator.patch import PATCH_KEY
from shardwright.vllm_compat.patch_targets import PatchTarget
from shardwright.vllm_compat.version import VLLM_SERIES, VLLM_VERSION
from tests.engine.exactness import TOLERANCE, assert_logprobs_match, get_max_difference, make_patch
from tests.plugin.faults import raises_plugin_error, unload_plugin
from tests.plugin.standard_cases import CASES_BY_NAME, FEED_FORWARD, VOCABULARY

ARCHITECTURE = "Qwen2ForCausalLM"
PATCH = make_patch(ARCHITECTURE, 1, FEED_FORWARD, VOCABULARY)
PATCH_RELEASE = f"{VLLM_SERIES}.99"


class Layer:
    def __init__(self, width, prefix=""):
        self.width = width


@pytest.fixture(scope="module")
def model(engines, tmp_path_factory):
    return CASES_BY_NAME[ARCHITECTURE].write_checkpoint(engines, tmp_path_factory.mktemp("model"))


def add_parameter(target):
    """Give the function `target` one more keyword parameter, as a vLLM release might."""
    function = getattr(target.import_owner(), target.attribute_name)
    signature = inspect.signature(function)
    parameter = inspect.Parameter("new_option", inspect.Parameter.KEYWORD_ONLY, default=None)
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values(), parameter])


def remove_target(target):
    delattr(target.import_owner(), target.attribute_name)


def simulate_release(version, modify_vllm=None):
    """Load the plugin again, on a vLLM that reports `version` and has been changed by `modify_vllm`."""
    unload_plugin()
    if modify_vllm:
        modify_vllm()
    patching.version = lambda distribution: version
    for function in (patching.get_installed_version, patching.verify_target, install_config_hooks):
        function.cache_clear()
    install_config_hooks()


@pytest.mark.parametrize(
    "install",
    [partial(patching.override_arguments, override=dict), partial(patching.replace_target, value=None)],
)
def test_patching_rejects_target_that_is_not_in_table(install):
    constructor = Layer.__init__
    with pytest.raises(PluginError, match="is not a member of vllm_compat's PatchTarget"):
        install(f"{__name__}:Layer.__init__")
    assert Layer.__init__ is constructor


def test_wrap_constructor_overrides_arguments_and_rejects_unknown_names(monkeypatch):
    constructor = patching.wrap_constructor(
        Layer.__init__, lambda arguments: {arguments["prefix"] or "width": 3}
    )
    monkeypatch.setattr(Layer, "__init__", constructor)
    assert Layer(2).width == 3
    with pytest.raises(PluginError, match="has no parameter 'size'"):
        Layer(2, prefix="size")


@pytest.mark.engine
def test_every_target_has_its_expected_signature(h100_engines):
    signatures = h100_engines.call_in_fork(lambda: {t.name: t.inspect_signature() for t in PatchTarget})
    assert signatures == {target.name: target.expected_signature for target in PatchTarget}
    assert not [name for name, signature in signatures.items() if signature.startswith("missing")]


@pytest.mark.engine
def test_patch_release_applies_remedies_whose_targets_are_unchanged(engines, model):
    """The remedies in use do not patch the one target that this release changes."""
    release = partial(
        simulate_release, f"{PATCH_RELEASE}+cu130", partial(add_parameter, PatchTarget.LLAMA_MLP)
    )
    padded = engines.compute_logprobs(model, 3, CASES_BY_NAME[ARCHITECTURE].patch, release)
    assert get_max_difference(engines.compute_logprobs(model), padded) < TOLERANCE


@pytest.mark.engine
@pytest.mark.parametrize(
    ("version", "modify_vllm", "message"),
    [
        ("99.0.0", None, rf"vLLM 99\.0\.0 is installed, but the plugin supports only the {VLLM_SERIES}\.x"),
        (f"{PATCH_RELEASE}rc1", None, f"vLLM {PATCH_RELEASE}rc1 is installed"),
        (
            PATCH_RELEASE,
            partial(add_parameter, PatchTarget.VOCAB_PARALLEL_EMBEDDING),
            rf"pad-vocabulary: patch target \S+:VocabParallelEmbedding.__init__ "
            rf"changed in vLLM {PATCH_RELEASE}: "
            rf"expected \(self, .*, found \(self, .*new_option=\.\.\.\); use vLLM {VLLM_VERSION}",
        ),
        (
            PATCH_RELEASE,
            partial(remove_target, PatchTarget.REGISTER_MODEL_CONFIG),
            r"patch target \S+:register_model_config changed .* found missing",
        ),
    ],
    ids=["minor release", "release candidate", "changed worker target", "removed front-end target"],
)
def test_incompatible_release_rejects_remedies_but_serves_native_layouts(
    engines, model, version, modify_vllm, message
):
    release = partial(simulate_release, version, modify_vllm)
    with raises_plugin_error(message):
        engines.compute_logprobs(model, 1, PATCH, release)
    native = engines.compute_logprobs(model, 1, make_patch(ARCHITECTURE, 1), release)
    assert native == engines.compute_logprobs(model)


@pytest.mark.engine
def test_stored_patch_of_version_1_is_exact(engines, model):
    """The file is the patch that commit 845bb05 plans for this model at TP 3."""
    stored = json.loads(Path(__file__).with_name("stored_patch_v1.json").read_text())
    patch = parse_patch({PATCH_KEY: stored})
    assert patch.model_dump(mode="json") == stored
    assert_logprobs_match(engines, model, patch, faults=[])
