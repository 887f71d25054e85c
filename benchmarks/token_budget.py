"""Measure the gain from tuning a pipeline's `max_num_batched_tokens`, and the error of the throughput model.

    python -m benchmarks.token_budget

A seeded sample of pipelines and workloads runs through vLLM's scheduler with the default and tuned budgets.
Step times are modelled, so this validates the batches that the model assumes, not the speed of a GPU.
"""

from itertools import product
from random import Random
from statistics import geometric_mean, median
from typing import NamedTuple

import shardwright as sw
from benchmarks.replay import MODELS_DIRECTORY, replay_workload
from shardwright.fleet.loader import parse_gpus
from shardwright.planner.cost.estimator import estimate_on_first_gpus, estimate_replica
from shardwright.planner.cost.inputs import EstimatorInputs

SAMPLE_COUNT, SEED = 24, 2
REPLICAS = [  # model, GPUs, TP size
    ("qwen3-32b", "8xA4000", 2),
    ("qwen3-32b", "6x4090", 1),
    ("qwen3-32b-awq", "2x3090", 1),
    ("qwen3-14b", "3xA5000", 1),
    ("llama-3.1-70b", "8xL40S", 1),
    ("llama-3.1-70b", "4xH100 SXM", 2),
    ("qwen3-30b-a3b", "4x4090", 1),
    ("mixtral-8x7b", "4xA6000", 2),
]
LENGTHS = [(1024, 256), (4000, 200), (256, 256), (2000, 64)]  # input and output tokens
CONCURRENCIES = [4, 16, 64, 128]


class TokenBudgetComparison(NamedTuple):
    tuned_budget: int
    default_tokens_per_s: float  # replayed
    tuned_tokens_per_s: float  # replayed
    predicted_tokens_per_s: float  # at the tuned budget


def compare_token_budgets(model_name, gpus, tp_size, workload):
    fleet = parse_gpus(gpus)
    layout = sw.Layout(tensor=tp_size, pipeline=len(fleet.nodes[0].gpus) // tp_size)
    inputs = EstimatorInputs(sw.load_model(str(MODELS_DIRECTORY / model_name)), workload, sw.EngineSettings())
    default = estimate_on_first_gpus(inputs, layout, fleet)
    tuned = estimate_replica(inputs, default.topology, default.verdicts, layer_counts=default.layer_counts)
    default_rate = replay_workload(default)
    tuned_rate = default_rate if tuned.limits == default.limits else replay_workload(tuned)
    return TokenBudgetComparison(
        tuned.limits.max_num_batched_tokens, default_rate, tuned_rate, tuned.output_tokens_per_s
    )


def main():
    cases, results = Random(SEED).sample(list(product(REPLICAS, LENGTHS, CONCURRENCIES)), SAMPLE_COUNT), []
    print("Output tokens/s: replayed with the default budget, replayed with the tuned budget, and predicted")
    for (model_name, gpus, tp_size), (input_tokens, output_tokens), concurrency in cases:
        workload = sw.Workload(
            input_tokens=input_tokens, output_tokens=output_tokens, concurrency=concurrency
        )
        results.append(result := compare_token_budgets(model_name, gpus, tp_size, workload))
        load = f"{concurrency} x ({input_tokens} + {output_tokens})"
        label = f"{model_name} on {gpus}, {load}, budget {result.tuned_budget}"
        print(f"  {label:66}", *(f"{rate:6.0f}" for rate in result[1:]), flush=True)
    gains = [result.tuned_tokens_per_s / result.default_tokens_per_s for result in results]
    errors = [100 * abs(result.predicted_tokens_per_s / result.tuned_tokens_per_s - 1) for result in results]
    print(f"Gain: {geometric_mean(gains):.2f} times, from {min(gains):.2f} to {max(gains):.2f}")
    print(f"Prediction error: median {median(errors):.1f}%, maximum {max(errors):.1f}%")


if __name__ == "__main__":
    main()
