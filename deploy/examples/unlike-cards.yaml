# Pipeline parallelism over two GPU products. Each stage's layer count depends on its GPU's memory and speed.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-mixed
spec:
  model:
    source: Qwen/Qwen3-32B
  gpus:
    products: [RTX 5090, RTX 4090]
    mix: allow
  parallelism: {tensor: 1, pipeline: 3}
