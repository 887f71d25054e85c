"""The vLLM release that the tables in `generated/` describe, and the releases that are compatible with it."""

import re

from shardwright.vllm_compat.tables import read_table

[VLLM_VERSION] = read_table("version")
VLLM_SERIES = ".".join(VLLM_VERSION.split(".")[:2])


def is_supported_version(version: str) -> bool:
    """Return whether `version` is a final release with the major and minor number of `VLLM_VERSION`.

    A post-release number and a local label such as `+rocm7` are ignored. Release candidates and development
    builds are unsupported: they are built from vLLM's main branch, whatever their number.
    """
    return re.fullmatch(rf"{re.escape(VLLM_SERIES)}\.\d+(\.post\d+)?(\+.+)?", version) is not None
