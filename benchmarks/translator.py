"""Time `build_model` and `check` at two layer counts. `check` should take about the same time at both.

python -m benchmarks.translator
"""

import time

import shardwright as sw
from tests.model.configs import BLOCK_FP8, MLA, build_test_model

LAYER_COUNTS = (16, 1024)
TP_SIZES = range(1, 17)


def measure_cpu_ms(function):
    start = time.process_time()
    result = function()
    return (time.process_time() - start) * 1e3, result


def measure_run(layers, run):
    """Each run has a different hidden size, so that it hits no cache."""
    sizes = {"num_hidden_layers": layers, "hidden_size": 1024 + 128 * run}
    build_ms, model = measure_cpu_ms(lambda: build_test_model(MLA, BLOCK_FP8, **sizes))
    layouts = [sw.Layout(tensor=tensor) for tensor in TP_SIZES]
    check_ms, _ = measure_cpu_ms(
        lambda: [sw.check(model, layout, "H100", nearest=False) for layout in layouts]
    )
    return build_ms, check_ms / len(layouts)


def main():
    check_times = []
    for index, layers in enumerate(LAYER_COUNTS):
        runs = [measure_run(layers, 5 * index + run) for run in range(5)]
        build_ms, check_ms = map(min, zip(*runs, strict=True))
        check_times.append(check_ms)
        print(f"{layers:5} layers: build_model {build_ms:.1f} ms, check {check_ms:.2f} ms")
    layer_ratio, time_ratio = LAYER_COUNTS[1] // LAYER_COUNTS[0], check_times[1] / check_times[0]
    print(f"{layer_ratio} times the layers: {time_ratio:.2f} times as long to check")


if __name__ == "__main__":
    main()
