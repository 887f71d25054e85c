# An MoE model on four GPUs: attention uses DP2 x TP2, and the experts use expert parallelism over all four.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-experts
spec:
  model:
    source: Qwen/Qwen3-30B-A3B
  parallelism: {data: 2, tensor: 2, expert: true}
  workload: {concurrency: 64}
