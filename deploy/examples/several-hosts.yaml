# One replica across both nodes of fleets/hgx.yaml. Each node runs one pod, and the pods start and stop together.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: llama-405b
spec:
  model:
    source: meta-llama/Llama-3.1-405B-Instruct
    tokenSecretRef: {name: hub, key: token}
  parallelism: {pipeline: 2, tensor: 8}
  workload: {concurrency: 64, maxContext: 131072}
