"""Compare the translator's verdicts with real vLLM's constructors, with the plugin off and on."""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

import shardwright as sw
from shardwright.fleet.catalog.catalog import get_gpu_spec
from shardwright.launch.vllm_command import build_patch_args
from tests.oracle.meta_builder import MetaModelBuilder
from tests.oracle.random_configs import write_random_configs

CONFIG_DIRECTORY = Path("build/oracle")
BYTES_TOLERANCE = 0.01
# The translator rejects a few shapes that vLLM builds but then fails to load or run.
MAX_FALSE_REJECTION_RATIO = 0.02


def iter_disagreements(builder, directory, layout, verdict, remedies_only):
    """Yield `(kind, detail)` for each result of vLLM that contradicts `verdict`.

    The kinds: `false-acceptance` (vLLM rejects a native layout), `false-rejection` (vLLM builds a non-native
    one without remedies), `remedy` (vLLM rejects a mitigated one) and `bytes` (the weight bytes differ).
    """
    if not remedies_only:
        unpatched = builder.build_model(directory, layout)
        if verdict.status == "native":
            yield from _compare_weight_bytes(unpatched, verdict, "false-acceptance")
        elif unpatched.weight_bytes is not None:
            yield "false-rejection", "; ".join(finding.message for finding in verdict.findings)
    if verdict.status == "mitigated":
        yield from _compare_weight_bytes(
            builder.build_model(directory, verdict.layout, build_patch_args(verdict.patch)), verdict, "remedy"
        )


def _compare_weight_bytes(result, verdict, rejection_kind):
    if result.weight_bytes is None:
        yield rejection_kind, result.error
    elif abs(verdict.weight_bytes / result.weight_bytes - 1) > BYTES_TOLERANCE:
        yield "bytes", f"predicted {verdict.weight_bytes:,}, vLLM holds {result.weight_bytes:,}"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.oracle", description=__doc__)
    add = parser.add_argument
    add("directories", nargs="*", type=Path, help="searched for config.json files; default: generated shapes")
    add("--gpu", default="H100 SXM", help="an NVIDIA GPU product")
    add("--tp", type=int, nargs="+", default=range(2, 9))
    add("--pp", type=int, default=1)
    add("--ep", action="store_true")
    add("--shapes", type=int, default=40, help="how many shapes to generate")
    add("--seed", type=int, default=0)
    add("--sample", type=int, help="try only this many of the TP sizes on each model")
    add("--remedies-only", action="store_true", help="build only the mitigated cases")
    add("--trust-remote-code", action="store_true", help="run the Python files beside a config")
    return parser.parse_args()


def main():
    options = parse_arguments()
    directories = [
        config.parent for root in options.directories for config in sorted(root.rglob("config.json"))
    ]
    if options.directories and not directories:
        sys.exit("no config.json found")
    gpu_spec = get_gpu_spec(options.gpu)
    builder = MetaModelBuilder(gpu_spec, options.trust_remote_code)
    rng = random.Random(options.seed)
    statuses, disagreements = Counter(), Counter()
    for directory in directories or write_random_configs(CONFIG_DIRECTORY, options.shapes, options.seed):
        model = sw.load_model(str(directory))
        if model.remote_code and not (options.trust_remote_code and any(directory.glob("*.py"))):
            print(f"note: {directory} may need its own code and --trust-remote-code to agree", flush=True)
        for tp_size in rng.sample(options.tp, options.sample) if options.sample else options.tp:
            layout = sw.Layout(tensor=tp_size, pipeline=options.pp, expert=options.ep)
            verdict = sw.check(model, layout, gpu=gpu_spec)
            statuses[verdict.status] += 1
            for kind, detail in iter_disagreements(
                builder, directory, layout, verdict, options.remedies_only
            ):
                disagreements[kind] += 1
                print(f"{kind}: {directory} at {layout} is {verdict.status}: {detail}", flush=True)
    print(
        f"{statuses.total()} cases on {gpu_spec.product}: {dict(statuses)}; "
        f"disagreements: {dict(disagreements)}"
    )
    has_too_many_false_rejections = (
        disagreements.pop("false-rejection", 0) > MAX_FALSE_REJECTION_RATIO * statuses.total()
    )
    return 1 if disagreements or has_too_many_false_rejections else 0


if __name__ == "__main__":
    sys.exit(main())
