# What 0.2.0 read from fleet.yaml, less what it took from its catalogue or made up.
line:
  gpus:
  - index: 0
    product: '5090'
    links: X PHB PHB
  - index: 1
    product: '5090'
    links: PHB X PHB
  - index: 2
    product: '4090'
    links: PHB PHB X
terms:
  gpus:
  - index: 0
    product: L4
  - index: 1
    product: L4
  - index: 2
    product: GA102 [GeForce RTX 3090] (rev a1)
  - index: 3
    product: h100_sxm5
odd:
  gpus:
  - index: 0
    product: Prototype X1
    capability: 120
    memoryBytes: 34359738368
  - index: 1
    product: Prototype X2
    capability: 90
    memoryBytes: 85899345920
