# Eight workstation GPUs on PCIe, without peer-to-peer access.
nodes:
  - name: rig
    gpus: [{product: NVIDIA RTX A4000, count: 8}]
    link: {kind: pcie, generation: 4, width: 16, peerToPeer: false}
    hostMemory: 256Gi
