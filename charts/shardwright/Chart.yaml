apiVersion: v2
name: shardwright
description: Serves a model with vLLM on whatever GPUs you own
type: application
version: 0.4.0
appVersion: 0.4.0
# Admission policies, node names in tokens and the preStop sleep action are all on by default from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [vllm, gpu, inference, operator]
