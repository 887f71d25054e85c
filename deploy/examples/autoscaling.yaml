# Scales on the waiting requests per replica. A metrics adapter must expose vLLM's gauge under this name.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-scaled
spec:
  model:
    source: Qwen/Qwen3-14B
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen-scaled
spec:
  scaleTargetRef: {apiVersion: shardwright.dev/v1alpha1, kind: ModelDeployment, name: qwen-scaled}
  minReplicas: 2
  maxReplicas: 6
  metrics:
    - type: Pods
      pods:
        metric: {name: vllm_num_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
