# Disaggregated prefill and decode, with Mooncake. The engine image must include `mooncake-transfer-engine`.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-mooncake
spec:
  model:
    source: Qwen/Qwen3-32B
  disaggregation:
    connector: mooncake
