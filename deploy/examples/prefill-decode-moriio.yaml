# Disaggregated prefill and decode on AMD GPUs, with MoRIIO. The engine image must include the `mori` package.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-mori
spec:
  model:
    source: Qwen/Qwen3-32B
  gpus:
    products: [MI300X]
  disaggregation:
    connector: moriio
