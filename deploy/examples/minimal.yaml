# The model is the only required field. Shardwright selects the layout with the highest throughput per GPU.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    source: Qwen/Qwen3-32B
