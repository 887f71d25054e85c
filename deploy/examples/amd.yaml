# AMD and Intel GPUs need no special settings. The override applies only to replicas on AMD GPUs.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-amd
spec:
  model:
    source: Qwen/Qwen3-32B
  gpus:
    products: [MI300X]
  engine:
    overrides:
      - match: {vendor: amd}
        env: [{name: VLLM_ROCM_USE_AITER, value: "1"}]
