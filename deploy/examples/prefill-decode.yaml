# Disaggregated prefill and decode, on separate GPUs. NIXL transfers the KV cache between them.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-split
spec:
  model:
    source: Qwen/Qwen3-32B
  replicas: 1 # decode
  workload: {inputTokens: 8192, outputTokens: 512, concurrency: 32}
  disaggregation:
    connector: nixl
    prefill:
      replicas: 2
      parallelism: {tensor: 2}
    decode:
      parallelism: {tensor: 4}
