"""Replicates on every rank the layers that cannot be sharded."""

from functools import partial
from typing import Any

from shardwright.plugin.change import Change, RemedyHandler
from shardwright.plugin.patching import Arguments, override_arguments, replace_target
from shardwright.vllm_compat.patch_targets import PatchTarget


def create_encoder_replication_handler(*projections: str) -> RemedyHandler:
    """Return the `replicate-towers` handler, which replicates the multimodal encoder (the "tower").

    It is for models whose encoder supports data parallelism but for which vLLM ignores `--mm-encoder-tp-mode
    data`. `projections` names the linear layers after the encoder, which vLLM would still shard.
    """

    def enable_encoder_data_parallel(vllm_config: Any) -> None:
        multimodal_config = vllm_config.model_config.multimodal_config
        replace_target(PatchTarget.MM_ENCODER_TP_MODE, "data", instance=multimodal_config)

    return lambda remedy, config: Change(
        configure=enable_encoder_data_parallel, install=partial(replicate_linear_layers, *projections)
    )


def replicate_linear_layers(*modules: str) -> None:
    """Disable tensor parallelism in the linear layers whose names end with one of `modules`.

    Name both layers of a column-parallel and row-parallel pair.
    """

    def disable_tp(arguments: Arguments) -> Arguments:
        return {"disable_tp": True} if arguments["prefix"].endswith(modules) else {}

    override_arguments(PatchTarget.COLUMN_PARALLEL_LINEAR, disable_tp)
    override_arguments(PatchTarget.ROW_PARALLEL_LINEAR, disable_tp)
