# Seven mining GPUs with unlocked memory, on PCIe 2.0 x4 links, in a node with little host memory.
nodes:
  - name: rig
    gpus: [{product: CMP 170HX 64GB, count: 7}]
    link: {kind: pcie, generation: 2, width: 4, peerToPeer: false}
    hostMemory: 61Gi
