# Three heterogeneous nodes: two GeForce generations, NVLink-bridged GPU pairs, and data center GPUs.
nodes:
  - name: desk
    gpus:
      - {product: RTX 5090, count: 2}
      - {product: RTX 4090, count: 3}
    hostMemory: 192Gi
  - name: pairs
    gpus: [{product: RTX 3090, count: 4}]
    hostMemory: 128Gi
    topology: |
            GPU0  GPU1  GPU2  GPU3
      GPU0   X    PHB   SYS   NV4
      GPU1  PHB    X    NV4   SYS
      GPU2  SYS   NV4    X    PHB
      GPU3  NV4   SYS   PHB    X
  - name: server
    gpus: [{product: L40S, count: 4}]
    hostMemory: 512Gi
network: {gbps: 25, rdma: false}
