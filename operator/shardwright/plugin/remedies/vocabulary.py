"""Pads the embedding table and the LM head, so that the TP size divides their row count."""

import math
from typing import Any

from shardwright.plugin.change import Built, Change, RemedyHandler, require
from shardwright.plugin.errors import PluginError
from shardwright.plugin.patching import Arguments, override_arguments
from shardwright.translator.patch import VOCABULARY_ALIGNMENT, Remedy
from shardwright.vllm_compat.patch_targets import PatchTarget


def create_vocabulary_handler(field: str = "vocab_size") -> RemedyHandler:
    """Return the `pad-vocabulary` handler for a model whose vocabulary size is the config's `field`.

    vLLM itself fills the added rows with zeros, and drops their logits before sampling.
    """

    def pad_vocabulary(remedy: Remedy, config: Any) -> Change:
        vocab_size, rows = getattr(config, field), remedy.after["rows"]
        default_rows = math.ceil(vocab_size / VOCABULARY_ALIGNMENT) * VOCABULARY_ALIGNMENT
        if remedy.before["rows"] != default_rows:
            require(remedy, rows=vocab_size)
        if rows < vocab_size:
            raise PluginError(f"a vocabulary of {vocab_size} does not fit in {rows} rows")

        def override_padding_size(arguments: Arguments) -> Arguments:
            return {"padding_size": rows} if arguments["num_embeddings"] == vocab_size else {}

        module_pattern = (
            r"(?:\w+\.)*(?:embed_tokens(?:_per_layer)?|word_embeddings|embedding|lm_head|output_layer)"
        )
        return Change(
            install=lambda: override_arguments(PatchTarget.VOCAB_PARALLEL_EMBEDDING, override_padding_size),
            built=(Built(module_pattern, "num_embeddings_padded", default_rows, rows),),
        )

    return pad_vocabulary
