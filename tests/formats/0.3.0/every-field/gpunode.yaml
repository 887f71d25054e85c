# As release 0.3.0 and the API server stored them.
apiVersion: shardwright.dev/v1alpha1
kind: GPUNode
metadata:
  creationTimestamp: '2027-01-08T01:27:30Z'
  generation: 2
  name: padded-0
  ownerReferences:
  - apiVersion: v1
    kind: Node
    name: padded-0
    uid: c1a52832-a9a2-4518-9505-9c9aa8544810
  resourceVersion: '520'
  uid: d28628c1-3a61-48d7-a196-d0f3b7102b22
spec:
  disabledGPUs:
  - '2'
status:
  gpus:
  - index: 0
    links: X PCIE PCIE
    memoryBytes: 25253904384
    pciAddress: '0000:01:00.0'
    product: RTX 4090
    uuid: GPU-ccc5f6c3-6639-55e3-a383-f5cfbbf4fdb7
    vendor: nvidia
  - index: 1
    links: PCIE X PCIE
    memoryBytes: 25253904384
    pciAddress: '0000:02:00.0'
    product: RTX 4090
    uuid: GPU-9d4cc2f2-474e-5efa-b860-ca775699505b
    vendor: nvidia
  - index: 2
    links: PCIE PCIE X
    memoryBytes: 25253904384
    pciAddress: '0000:03:00.0'
    product: RTX 4090
    uuid: GPU-d9330267-5769-550e-b3ab-0e9de57f3c0b
    vendor: nvidia
  heartbeatTime: '2027-01-08T01:27:30Z'
  simulated: true
  summary: 3 x RTX 4090
