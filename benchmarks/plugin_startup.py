"""Measures the plugin's share of engine startup CPU time, with and without remedies, on real vLLM.

    python -m benchmarks.plugin_startup

The model is tiny but has 80 layers, and nothing is compiled or captured, so a real startup takes longer. A
profiling timer samples the stack. A sample counts for the plugin if a Shardwright frame is nearer to the top
of the stack than any vLLM frame.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.engine.environment import REPOSITORY, get_engine_environment

TP_SIZE = 2
SAMPLE_INTERVAL_SECONDS = 0.002
CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": 80,
    "hidden_size": 320,
    "vocab_size": 256,
}
SIZES = {
    "inert": {"num_attention_heads": 10, "num_key_value_heads": 2, "intermediate_size": 128},
    "with remedies": {"num_attention_heads": 5, "num_key_value_heads": 1, "intermediate_size": 127},
}
# The phase of a sample, by the module of the outermost Shardwright frame. A module body counts as importing.
PHASES = {
    "importing": ("__init__",),
    "configuring": ("config",),
    "building": ("worker", "model_loader", "patching"),
    "padding": ("transform", "lazy_tensor"),
    "reporting": ("reporting",),
}
PACKAGE_DIRECTORY = str(REPOSITORY / "operator" / "shardwright")


def get_phase(frame):
    package_frames = []
    while frame and "/vllm/" not in (file := frame.f_code.co_filename):
        package_frames += [frame.f_code] * file.startswith(PACKAGE_DIRECTORY)
        frame = frame.f_back
    if not package_frames:
        return "vLLM"
    if any(code.co_name == "<module>" for code in package_frames):
        return "importing"
    if package_frames[-1].co_name == "shardwright_report":
        return "reporting"
    file = Path(package_frames[-1].co_filename).stem
    return next((phase for phase, files in PHASES.items() if file in files), "configuring")


def start_sampling(seconds):
    """Add CPU time to `seconds` by phase. A fork inherits the totals, but must call this again."""
    last = time.process_time()

    def record_sample(_signal, frame):
        nonlocal last
        seconds[get_phase(frame)] += time.process_time() - last
        last = time.process_time()

    signal.signal(signal.SIGPROF, record_sample)
    signal.setitimer(signal.ITIMER_PROF, SAMPLE_INTERVAL_SECONDS, SAMPLE_INTERVAL_SECONDS)


def start_rank(seconds, arguments, remedies):
    start_sampling(seconds)
    from vllm import LLM

    from shardwright.plugin.rank_report import RankReport
    from shardwright.plugin.reporting import iter_metric_samples

    llm = LLM(**arguments)
    reports = [RankReport.model_validate(raw) for raw in llm.collective_rpc("shardwright_report")]
    assert list(iter_metric_samples(remedies, reports))
    signal.setitimer(signal.ITIMER_PROF, 0)
    return seconds


def prepare_model(directory, sizes):
    import shardwright as sw
    from shardwright.translator.patch import Mitigations
    from tests.engine.checkpoints import write_random_checkpoint

    write_random_checkpoint(directory, CONFIG | sizes)
    model, mitigations = sw.load_model(str(directory)), Mitigations(max_overhead_percent=1000)
    return sw.check(model, sw.Layout(tensor=TP_SIZE), "H100", mitigations=mitigations).patch


def measure_startup(root_directory):
    imports = Counter()
    start_sampling(imports)
    from vllm import LLM  # noqa: F401

    from tests.engine import fork_server, runner

    fork_server.import_cpu_modules()
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{'CPU seconds of rank 0':22}{'start':>7}", *(f"{phase:>12}" for phase in PHASES), "  our share")
    for name, sizes in SIZES.items():
        [patch] = fork_server.run_forked([partial(prepare_model, root_directory / name, sizes)])
        arguments = runner.build_engine_arguments(str(root_directory / name), TP_SIZE, patch, {})
        seconds = runner.run_on_ranks(TP_SIZE, partial(start_rank, imports, arguments, patch.remedies))[0]
        total_seconds, phases = seconds.total(), (f"{seconds[phase]:12.3f}" for phase in PHASES)
        print(
            f"{name:22}{total_seconds:7.1f}",
            *phases,
            f"{1 - seconds['vLLM'] / total_seconds:11.1%}",
            flush=True,
        )


def main():
    if len(sys.argv) > 1:
        return measure_startup(Path(sys.argv[1]))
    engine_settings = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "HF_HUB_OFFLINE": "1",
    }
    with tempfile.TemporaryDirectory() as root_directory:
        # A new process, since the environment must be there at its start.
        command = [sys.executable, "-m", "benchmarks.plugin_startup", root_directory]
        return subprocess.call(command, env=os.environ | get_engine_environment() | engine_settings)


if __name__ == "__main__":
    sys.exit(main())
