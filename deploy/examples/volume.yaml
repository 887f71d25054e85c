# A checkpoint on a volume: the directory qwen3-14b in the PersistentVolumeClaim "models".
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen-local
spec:
  model:
    source: pvc://models/qwen3-14b
  engine:
    args: [--enable-auto-tool-choice, --tool-call-parser, hermes]
