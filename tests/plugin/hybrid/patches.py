"""Computes the minimal padding for a config and a TP size, independently of the translator and of any GPU."""

from tests.engine.exactness import make_patch, make_remedy


def round_up(size, multiple):
    return -(-size // multiple) * multiple


def make_group_remedy(name, tp_size, **sizes):
    """Round the first of `sizes`, a group count, up to a multiple of `tp_size`, and scale the others."""
    groups = next(iter(sizes.values()))
    return make_remedy(
        name, sizes, {key: size // groups * round_up(groups, tp_size) for key, size in sizes.items()}
    )


def iter_attention_remedies(config, tp_size):
    heads = config["num_attention_heads"]
    if "o_groups" in config:
        yield make_group_remedy("pad-latent-heads", tp_size, groups=config["o_groups"], heads=heads)
    elif "kv_lora_rank" in config:
        yield make_group_remedy("pad-latent-heads", tp_size, heads=heads)
    else:
        # Two KV heads with five queries each: distributed over copies if there are enough ranks.
        before = {"heads": heads, "kv_heads": config["num_key_value_heads"], "head_dim": config["head_dim"]}
        copies = max(1, tp_size // before["kv_heads"])
        per_rank = round_up(heads // before["kv_heads"], copies) // copies
        yield make_remedy(
            "pad-heads",
            before,
            before | {"heads": per_rank * tp_size, "kv_heads": tp_size, "kv_copies": copies},
        )
    if "linear_num_key_heads" in config:
        counts = {
            "key_heads": config["linear_num_key_heads"],
            "value_heads": config["linear_num_value_heads"],
        }
        yield make_group_remedy("pad-delta-heads", tp_size, **counts)
    if "mamba_num_heads" in config:
        yield make_group_remedy(
            "pad-mamba-heads", tp_size, groups=config["n_groups"], heads=config["mamba_num_heads"]
        )


def iter_mlp_widths(config, expert_parallel):
    routed = config.get("moe_intermediate_size")
    if not routed or config.keys() & {"first_k_dense_replace", "mlp_only_layers", "hybrid_override_pattern"}:
        yield "pad-feed-forward", config["intermediate_size"]
    if routed:
        shared_width = config.get("shared_expert_intermediate_size") or config.get(
            "moe_shared_expert_intermediate_size"
        )
        yield "pad-shared-experts", shared_width or routed * config["n_shared_experts"]
    if routed and not expert_parallel:
        yield "pad-experts", routed


def build_minimal_patch(architecture, config, tp_size, expert_parallel=False, block=1):
    """Return the patch for `tp_size`. Each rank's share of an MLP size is a multiple of `block`."""
    config = config.get("text_config", config)
    remedies = [
        *iter_attention_remedies(config, tp_size),
        *(
            make_group_remedy(name, tp_size * block, width=width)
            for name, width in iter_mlp_widths(config, expert_parallel)
        ),
        make_remedy(
            "pad-vocabulary",
            {"rows": config["vocab_size"]},
            {"rows": round_up(config["vocab_size"], 64 * tp_size)},
        ),
    ]
    return make_patch(
        architecture, tp_size, *(remedy for remedy in remedies if remedy.before != remedy.after)
    )
