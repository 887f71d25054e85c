"""`check_pair`: KV cache compatibility between a prefill and a decode replica."""

import pytest

import shardwright as sw
from shardwright.translator.constraints.disaggregation import check_pair
from tests.model.configs import DELTA, DENSE, SINKS, SPARSE_MLA, build_test_model

pytestmark = pytest.mark.usefixtures("all_remedies_verified")

CONNECTORS = ["nixl", "moriio", "mooncake"]


def get_pair_messages(
    config, connector, prefill, decode, *, pass_peer_tensor=True, pp_sizes=(1, 1), **decode_options
):
    model = build_test_model(config)

    def check_role(tensor, pipeline, peer, **options):
        layout = sw.Layout(tensor=tensor, pipeline=pipeline)
        return sw.check(model, layout, "H100", peer_tensor=peer if pass_peer_tensor else None, **options)

    verdicts = (
        check_role(prefill, pp_sizes[0], decode),
        check_role(decode, pp_sizes[1], prefill, **decode_options),
    )
    return " ".join(finding.message for finding in check_pair(model, connector, *verdicts))


@pytest.mark.parametrize("connector", CONNECTORS)
@pytest.mark.parametrize("sizes", [(4, 8), (8, 4), (3, 6), (6, 3), (1, 5), (4, 1)])
def test_check_pair_accepts_multiple_in_either_direction(connector, sizes):
    assert get_pair_messages(DENSE, connector, *sizes) == ""


@pytest.mark.parametrize("connector", CONNECTORS)
def test_check_pair_rejects_non_multiple_tp_sizes_with_suggestions(connector):
    message = get_pair_messages(DENSE, connector, 6, 4)
    assert "multiple of the other, but prefill has 6 and decode has 4; try 6 and 3, or 8 and 4" in message


def test_check_pair_rejects_independently_padded_heads():
    assert "prefill has unpadded heads and decode has 18 heads" in get_pair_messages(
        DENSE, "nixl", 1, 3, pass_peer_tensor=False
    )


@pytest.mark.parametrize(
    ("config", "connector", "pp_sizes", "expected"),
    [
        (DENSE, "nixl", (2, 1), ""),
        (DENSE, "nixl", (1, 2), "only on the prefill side"),
        (DENSE, "moriio", (1, 2), "only on the prefill side"),
        (DENSE, "mooncake", (1, 2), ""),
        (SPARSE_MLA, "nixl", (2, 1), "sparse MLA"),
        (SPARSE_MLA, "mooncake", (2, 1), "equal pipeline sizes"),
        (DELTA, "nixl", (2, 1), "an attention layer in each"),
        (SINKS, "moriio", (1, 1), "sliding window"),
    ],
)
def test_check_pair_applies_connector_specific_rules(config, connector, pp_sizes, expected):
    message = get_pair_messages(config, connector, 2, 2, pp_sizes=pp_sizes)
    assert expected in message if expected else message == ""


def test_check_pair_rejects_unequal_hybrid_block_sizes():
    assert get_pair_messages(DELTA, "nixl", 1, 2) == ""
    assert "equal KV cache block sizes" in get_pair_messages(DELTA, "nixl", 4, 1)


def test_check_pair_rejects_mismatched_dtypes():
    assert "bfloat16 and decode has float16" in get_pair_messages(DENSE, "nixl", 2, 2, dtype="float16")
    assert "auto and decode has fp8" in get_pair_messages(DENSE, "nixl", 2, 2, kv_cache_dtype="fp8")
