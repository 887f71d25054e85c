"""`shardwright launch` for a pod that was given one GPU several times. The argument is the GPU count."""

import sys

from shardwright.launch import launcher
from tests.gpu.device import replicate_gpu

if __name__ == "__main__":
    gpu_count = int(sys.argv[1])
    list_visible_gpus = launcher.discover_visible_gpus
    launcher.discover_visible_gpus = lambda vendor: [
        replica for gpu in list_visible_gpus(vendor) for replica in replicate_gpu(gpu, gpu_count)
    ]
    sys.exit(launcher.run_launcher())
