"""Times each Python API call, excluding imports."""

import json
import time

import shardwright as sw
from benchmarks.interfaces.inputs import GPU_PRODUCTS, MODELS, write_deepseek_checkpoint, write_fleet

RUN_COUNT = 3
# The model, its layout, the fleet's node count, and the GPUs of a single node.
INPUT_SIZES = {
    "small": ("llama-3.1-8b", sw.Layout(), 1, "4090"),
    "large": ("deepseek-v3", sw.Layout(tensor=8, pipeline=61), 10_000, "8xH200+4xL40S+4x4090"),
}


def time_calls(directory):
    write_deepseek_checkpoint(directory / "deepseek-v3")
    (directory / "llama-3.1-8b").mkdir()
    columns = [
        [_measure_calls(directory, run, *size) for run in range(RUN_COUNT)] for size in INPUT_SIZES.values()
    ]
    print()
    for title, (model, layout, node_count, gpus) in INPUT_SIZES.items():
        print(f"{title}: {model} at {layout}; nodes: {node_count:,}; single node: {gpus}")
    print(*(f"{title:>9}" for title in INPUT_SIZES), " CPU ms")
    for call in columns[0][0]:
        print(*(f"{min(run[call] for run in runs) * 1e3:9.2f}" for runs in columns), "", call)


def _measure_calls(directory, run, name, layout, node_count, gpus):
    """Return the CPU seconds of each call. Each run uses a different vocabulary size, to avoid cache hits."""
    config = json.loads((MODELS / name / "config.json").read_text())
    config["vocab_size"] += 1024 * run
    for file in ("config.json", "standalone.json"):
        (directory / name / file).write_text(json.dumps(config))
    seconds = {}

    def time_call(title, call, *args):
        start = time.process_time()
        result = call(*args)
        seconds[title] = time.process_time() - start
        return result

    def empty_constraint(context):
        return ()

    model = time_call("load_model of a config", sw.load_model, directory / name / "standalone.json")
    time_call(
        "load_model of a directory (the large one has safetensors headers)", sw.load_model, directory / name
    )
    fleet = time_call("load_fleet", sw.load_fleet, write_fleet(directory / "fleet.yaml", node_count))
    time_call("parse_gpus", sw.parse_gpus, gpus)
    time_call("check", sw.check, model, layout, GPU_PRODUCTS[0])
    time_call("estimate", sw.estimate, model, layout, fleet)
    request = time_call(
        "PlanRequest.model_validate", sw.PlanRequest.model_validate, {"workload": {"concurrency": 16}}
    )
    plan = time_call("plan", sw.plan, model, fleet, request)
    time_call("a plan's model_dump_json", plan.model_dump_json)
    time_call("register_constraints", sw.register_constraints, [f"Registered{name}{run}"], empty_constraint)
    time_call("translate", sw.translate([f"Decorated{name}{run}"]), empty_constraint)
    return seconds
