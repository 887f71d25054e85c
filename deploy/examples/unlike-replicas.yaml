# As many replicas as fit on up to 12 GPUs. They are heterogeneous, so a load-aware router distributes requests.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-everywhere
spec:
  model:
    source: Qwen/Qwen3-14B
  objective: throughput
  gpus: {fill: true, max: 12}
  workload: {maxContext: 8192}
