nodes:
  - name: line
    gpus: 2x5090+1x4090
    link: {path: Host-Bridge}
  - name: terms
    gpus: [2 x L4, "GA102 [GeForce RTX 3090] (rev a1)", gpu_1x_h100_sxm5]
  - name: odd
    gpus:
      - {product: Prototype X1, memory: 32GB, capability: 12}
      - {product: Prototype X2, memory: 80GB, capability: sm_90a}
