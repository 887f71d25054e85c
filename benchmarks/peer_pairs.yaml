# The fleet and model pairs of benchmarks/peer_rules.py. They were fixed before any result was seen, and a pair
# with an unfavorable result is not removed. `fleet` is the `nodes` list of a fleet file.
#
# Each planner may use the whole fleet: a peer's rule is reapplied to the remaining GPUs until it selects none.
# Every replica is saturated, so that the result is peak throughput and favors no replica count.
workload: {inputTokens: 1024, outputTokens: 256, concurrency: 512, maxContext: 8192}
pairs:
  - {kind: uniform, model: llama-3.1-8b, fleet: [{gpus: [{product: H100 SXM, count: 8}]}]}
  - {kind: uniform, model: qwen3-32b, fleet: [{gpus: [{product: H200 SXM, count: 8}]}]}
  - {kind: uniform, model: llama-3.1-70b, fleet: [{gpus: [{product: H100 SXM, count: 8}]}]}
  - {kind: uniform, model: qwen2.5-72b, fleet: [{gpus: [{product: A100 SXM 80GB, count: 8}]}]}
  - {kind: uniform, model: minimax-m2.5, fleet: [{gpus: [{product: H200 SXM, count: 8}]}]}
  - {kind: uniform, model: qwen3-235b-a22b-fp8, fleet: [{gpus: [{product: H100 SXM, count: 8}]}]}
  - {kind: uniform, model: deepseek-v3, fleet: [{gpus: [{product: MI300X, count: 8}]}]}
  - {kind: uniform, model: llama-3.1-405b, fleet: [{count: 2, gpus: [{product: H100 SXM, count: 8}]}]}

  - {kind: pcie, model: qwen3-32b, fleet: [{gpus: [{product: RTX A4000, count: 8}]}]}
  - {kind: pcie, model: llama-3.1-70b, fleet: [{gpus: [{product: L40S, count: 8}]}]}
  - {kind: pcie, model: qwen3-32b-awq, fleet: [{gpus: [{product: RTX 3090, count: 4}]}]}
  - {kind: pcie, model: qwen3-30b-a3b, fleet: [{gpus: [{product: RTX 4090, count: 8}]}]}
  - {kind: pcie, model: minimax-m2.5, fleet: [{gpus: [{product: RTX PRO 6000 Blackwell Server, count: 8}]}]}
  - {kind: pcie, model: qwen3-14b, fleet: [{count: 2, gpus: [{product: L4, count: 4}]}]}
  - {kind: pcie, model: mixtral-8x7b, fleet: [{gpus: [{product: RTX A6000, count: 4}]}]}

  - kind: odd
    model: qwen3-32b
    fleet: &miners
      - gpus: [{product: CMP 170HX 64GB, count: 7}]
        link: {kind: pcie, generation: 2, width: 4, peerToPeer: false}
  - {kind: odd, model: minimax-m2.5, fleet: *miners}
  - {kind: odd, model: llama-3.1-70b, fleet: [{gpus: [{product: H100 SXM, count: 7}]}]}
  - {kind: odd, model: llama-3.1-70b-awq, fleet: [{gpus: [{product: RTX 3090, count: 3}]}]}
  - {kind: odd, model: qwen3-32b, fleet: [{gpus: [{product: RTX 4090, count: 6}]}]}
  - {kind: odd, model: qwen3-14b, fleet: [{gpus: [{product: RTX A5000, count: 5}]}]}

  - kind: mixed
    model: qwen3-32b-awq
    fleet: [{gpus: [{product: RTX 5090, count: 2}, {product: RTX 4090, count: 3}]}]
  - kind: mixed
    model: qwen3-32b
    fleet: [{gpus: [{product: RTX A6000, count: 2}, {product: RTX 3090, count: 2}]}]
  - kind: mixed
    model: llama-3.1-70b
    fleet: [{gpus: [{product: H100 SXM, count: 4}]}, {count: 2, gpus: [{product: L40S, count: 4}]}]
  - kind: mixed
    model: llama-3.1-8b
    fleet: [{gpus: [{product: RTX 4090, count: 1}, {product: RTX 3060, count: 3}]}]
  - kind: mixed
    model: qwen3-30b-a3b
    fleet: [{gpus: [{product: A100 PCIe 80GB, count: 2}]}, {gpus: [{product: A10, count: 4}]}]
