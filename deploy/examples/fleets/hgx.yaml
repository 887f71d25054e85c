# Two HGX nodes on InfiniBand. NVSwitch connects the GPUs within each node.
nodes:
  - name: hgx
    count: 2
    gpus: [{product: H200, count: 8}]
    hostMemory: 2Ti
network: {gbps: 3200, rdma: true}
