# As release 0.3.0 and the API server stored them.
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:29Z'
  generation: 1
  name: disaggregated
  namespace: test-331214
  resourceVersion: '501'
  uid: 96ccdcd5-f272-4df2-83cc-d556fdbcb361
spec:
  auth:
    apiKeySecretRef:
      key: key
      name: api-key
    networkPolicy: true
  disaggregation:
    connector: nixl
    decode: {}
    prefill:
      replicas: 2
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: false
    mix: lastResort
    nodeSelector:
      pool: disaggregated
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/small
    trustRemoteCode: false
  objective: efficiency
  parallelism: {}
  replicas: 1
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: auto
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives:
  - 'TP1 x PP2 on RTX 4090: for prefill, loads, but serves 9,399 tokens/s per GPU, against 9,910 for TP1'
  - 'TP1 x PP3 on RTX 4090: for prefill, loads, but serves 8,206 tokens/s per GPU, against 9,910 for TP1'
  - 'TP2 on RTX 4090: for prefill, loads, but serves 5,470 tokens/s per GPU, against 9,910 for TP1'
  - 'TP3 on RTX 4090: for prefill, loads with pad-heads, pad-feed-forward, pad-vocabulary (+2% per token), but serves
    2,775 tokens/s per GPU, against 9,910 for TP1'
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 2 x (prefill TP1 on RTX 4090), decode TP1 on RTX 4090
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 3 of 3 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 3
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 2
    replicas: 1
    revision: 1-5862d5b8-e3b0c442-e10808d4-6a11c564
    spec:
      auth:
        apiKeySecretRef:
          key: key
          name: api-key
      disaggregation:
        prefill:
          replicas: 2
      gpus:
        nodeSelector:
          pool: disaggregated
      model:
        source: test/small
  layout: 2 x (prefill TP1), decode TP1
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    source: test/small
  notes: []
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: disaggregated-0
      pod: disaggregated-23c9b6-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 9910.3
    overheadPercent: 0
    remedies: []
    replica: 23c9b6
    role: prefill
    state: Ready
    timePerOutputTokenMs: 0
    timeToFirstTokenMs: 60.9
    upToDate: true
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: disaggregated-0
      pod: disaggregated-7bef3d-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 9910.3
    overheadPercent: 0
    remedies: []
    replica: 7bef3d
    role: prefill
    state: Ready
    timePerOutputTokenMs: 0
    timeToFirstTokenMs: 60.9
    upToDate: true
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: disaggregated-0
      pod: disaggregated-e468c0-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 3092.4
    overheadPercent: 0
    remedies: []
    replica: e468c0
    role: decode
    state: Ready
    timePerOutputTokenMs: 5.11
    timeToFirstTokenMs: 22.7
    upToDate: true
  readyReplicas: 1
  replicas: 1
  revision: 1-5862d5b8-e3b0c442-e10808d4-6a11c564
  selector: shardwright.dev/deployment=disaggregated,shardwright.dev/leader=true,shardwright.dev/role=decode
  updatedReplicas: 1
  url: http://disaggregated.test-331214.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:29Z'
  generation: 1
  name: dra
  namespace: test-331214
  resourceVersion: '443'
  uid: 97b21ae9-44be-4500-84af-cd64b33318f9
spec:
  auth:
    networkPolicy: true
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: false
    mix: lastResort
    nodeSelector:
      pool: dra
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/small
    trustRemoteCode: false
  objective: efficiency
  parallelism:
    pipeline: 1
    tensor: 2
  replicas: 1
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: auto
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives: []
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: TP2 on RTX 4090
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 1 of 1 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 2
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 0
    replicas: 1
    revision: 1-86d625b3-e3b0c442-e10808d4-17fa093d
    spec:
      gpus:
        nodeSelector:
          pool: dra
      model:
        source: test/small
      parallelism:
        pipeline: 1
        tensor: 2
  layout: TP2
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    source: test/small
  notes: []
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 2 x RTX 4090 (0, 1)
      node: dra-0
      pod: dra-79648f-0
    kvCacheTokens: 644631
    layers:
    - 16
    layout: TP2
    maxContext: 4096
    outputTokensPerS: 3062.9
    overheadPercent: 0
    remedies: []
    replica: 79648f
    role: both
    state: Ready
    timePerOutputTokenMs: 4.99
    timeToFirstTokenMs: 64.1
    upToDate: true
  readyReplicas: 1
  replicas: 1
  revision: 1-86d625b3-e3b0c442-e10808d4-17fa093d
  selector: shardwright.dev/deployment=dra,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 1
  url: http://dra.test-331214.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:29Z'
  generation: 1
  name: fill
  namespace: test-331214
  resourceVersion: '457'
  uid: dc7d84ba-4dd1-4009-a443-70af298a5744
spec:
  auth:
    networkPolicy: true
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: true
    mix: lastResort
    nodeSelector:
      pool: fill
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/small
    trustRemoteCode: false
  objective: efficiency
  parallelism: {}
  replicas: 1
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: auto
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives:
  - 'TP2 on RTX 4090: loads, but serves 1,531 tokens/s per GPU, against 2,395 for TP1'
  - 'TP1 x PP2 on RTX 4090: loads, but serves 1,441 tokens/s per GPU, against 2,395 for TP1'
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 3 x (TP1 on RTX 4090)
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 3 of 3 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 3
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 0
    replicas: 3
    revision: 1-86d625b3-e3b0c442-e10808d4-7e031282
    spec:
      gpus:
        fill: true
        nodeSelector:
          pool: fill
      model:
        source: test/small
  layout: 3 x (TP1)
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    source: test/small
  notes: []
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090 (0)
      node: fill-1
      pod: fill-2b3c8c-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 2395
    overheadPercent: 0
    remedies: []
    replica: 2b3c8c
    role: both
    state: Ready
    timePerOutputTokenMs: 6.42
    timeToFirstTokenMs: 72.2
    upToDate: true
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: fill-0
      pod: fill-c61414-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 2395
    overheadPercent: 0
    remedies: []
    replica: c61414
    role: both
    state: Ready
    timePerOutputTokenMs: 6.42
    timeToFirstTokenMs: 72.2
    upToDate: true
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: fill-0
      pod: fill-f6ce70-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 2395
    overheadPercent: 0
    remedies: []
    replica: f6ce70
    role: both
    state: Ready
    timePerOutputTokenMs: 6.42
    timeToFirstTokenMs: 72.2
    upToDate: true
  readyReplicas: 3
  replicas: 3
  revision: 1-86d625b3-e3b0c442-e10808d4-7e031282
  selector: shardwright.dev/deployment=fill,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 3
  url: http://fill.test-331214.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:29Z'
  generation: 1
  name: multi-node
  namespace: test-331214
  resourceVersion: '468'
  uid: 3f31bc04-ec8b-4fbe-aef7-98ba56ed4fac
spec:
  auth:
    networkPolicy: true
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: false
    mix: lastResort
    nodeSelector:
      pool: multi-node
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/large
    trustRemoteCode: false
  objective: efficiency
  parallelism: {}
  replicas: 1
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: auto
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives:
  - 'TP1 x PP4 on RTX 4090: loads, but serves 37.4 tokens/s per GPU, against 54.6 for TP2 x PP2'
  - 'TP2 on RTX 4090: the weights alone take 70.6 GiB, which is 23.6 GiB more than the 47.0 GiB there'
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: TP2 x PP2 on RTX 4090
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 1 of 1 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 4
  lastServed:
    commit: f5be024d6c9d9e8ae52f5258331bf72067a14ac3
    prefillReplicas: 0
    replicas: 1
    revision: 1-861eb364-e3b0c442-e10808d4-451ddad4
    spec:
      gpus:
        nodeSelector:
          pool: multi-node
      model:
        source: test/large
  layout: TP2 x PP2
  model:
    commit: f5be024d6c9d9e8ae52f5258331bf72067a14ac3
    source: test/large
  notes:
  - TP2 x PP2 spans 2 hosts, since no one host could serve it.
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 2 x RTX 4090 (0, 1)
      node: multi-node-0
      pod: multi-node-d8105a-0
    - gpus: 2 x RTX 4090 (0, 1)
      node: multi-node-1
      pod: multi-node-d8105a-1
    kvCacheTokens: 37734
    layers:
    - 44
    - 44
    layout: TP2 x PP2
    maxContext: 4096
    outputTokensPerS: 218.3
    overheadPercent: 0
    remedies: []
    replica: d8105a
    role: both
    state: Ready
    timePerOutputTokenMs: 71.38
    timeToFirstTokenMs: 895.8
    upToDate: true
  readyReplicas: 1
  replicas: 1
  revision: 1-861eb364-e3b0c442-e10808d4-451ddad4
  selector: shardwright.dev/deployment=multi-node,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 1
  url: http://multi-node.test-331214.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:28Z'
  generation: 1
  name: padded
  namespace: test-331214
  resourceVersion: '444'
  uid: 8237c1b0-4228-41cf-82a9-31a35b02e5bc
spec:
  auth:
    networkPolicy: true
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: false
    mix: lastResort
    nodeSelector:
      pool: padded
  mitigations:
    maxOverheadPercent: 100
    policy: auto
  model:
    source: test/small
    trustRemoteCode: false
  objective: efficiency
  parallelism:
    pipeline: 1
    tensor: 3
  replicas: 1
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: auto
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives: []
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: TP3 on RTX 4090
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 1 of 1 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 3
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 0
    replicas: 1
    revision: 1-86d625b3-e3b0c442-e10808d4-6cccb011
    spec:
      gpus:
        nodeSelector:
          pool: padded
      mitigations:
        maxOverheadPercent: 100
      model:
        source: test/small
      parallelism:
        pipeline: 1
        tensor: 3
  layout: TP3
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    source: test/small
  notes: []
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 3 x RTX 4090 (0, 1, 2)
      node: padded-0
      pod: padded-4a6a80-0
    kvCacheTokens: 876117
    layers:
    - 16
    layout: TP3
    maxContext: 4096
    outputTokensPerS: 2851
    overheadPercent: 2.5
    remedies:
    - pad-heads
    - pad-feed-forward
    - pad-vocabulary
    replica: 4a6a80
    role: both
    state: Ready
    timePerOutputTokenMs: 5.32
    timeToFirstTokenMs: 79
    upToDate: true
  readyReplicas: 1
  replicas: 1
  revision: 1-86d625b3-e3b0c442-e10808d4-6cccb011
  selector: shardwright.dev/deployment=padded,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 1
  url: http://padded.test-331214.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:29Z'
  generation: 1
  name: replanned
  namespace: test-331214
  resourceVersion: '490'
  uid: bdd74ce3-b30b-4340-82b2-7c2603293451
spec:
  auth:
    networkPolicy: true
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: false
    mix: lastResort
    nodeSelector:
      pool: replanned
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/small
    trustRemoteCode: false
  objective: efficiency
  parallelism: {}
  replicas: 1
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: auto
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives:
  - 'TP2 on RTX 4090: loads, but serves 1,531 tokens/s per GPU, against 2,395 for TP1'
  - 'TP1 x PP2 on RTX 4090: loads, but serves 1,441 tokens/s per GPU, against 2,395 for TP1'
  attempts:
  - cause: GraphCapture
    failure:
      cause: GraphCapture
      gpuMemoryUtilization: 0.92
      kvCacheTokens: 309512
      layout:
        data: 1
        expert: false
        pipeline: 1
        tensor: 1
      loadPeakBytes:
      - 2545025024
      lostGpus: []
      maxContext: 4096
      message: boom
      nodes:
      - replanned-0
      products:
      - RTX 4090
    message: boom
    nodes:
    - replanned-0
    number: 1
    replica: 35daab
    resolved: true
    revision: 1-86d625b3-e3b0c442-e10808d4-105e5dcc
    time: '2027-01-08T01:27:29Z'
    tried: TP1 on RTX 4090, context 4,096
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: TP1 on RTX 4090
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 1 of 1 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 1
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 0
    replicas: 1
    revision: 1-86d625b3-e3b0c442-e10808d4-105e5dcc
    spec:
      gpus:
        nodeSelector:
          pool: replanned
      model:
        source: test/small
  layout: TP1
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    source: test/small
  notes:
  - TP1 on RTX 4090 failed to capture graphs, so such cards now capture fewer and keep more memory free.
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: replanned-0
      pod: replanned-161bb8-0
    kvCacheTokens: 283064
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 2395
    overheadPercent: 0
    remedies: []
    replica: 161bb8
    role: both
    state: Ready
    timePerOutputTokenMs: 6.42
    timeToFirstTokenMs: 72.2
    upToDate: true
  readyReplicas: 1
  replicas: 1
  revision: 1-86d625b3-e3b0c442-e10808d4-105e5dcc
  selector: shardwright.dev/deployment=replanned,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 1
  url: http://replanned.test-331214.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-08T01:27:29Z'
  generation: 1
  name: routed
  namespace: test-331214
  resourceVersion: '504'
  uid: 2e923707-5ccd-415e-af13-bd843e51690d
spec:
  auth:
    apiKeySecretRef:
      key: key
      name: api-key
    networkPolicy: true
  engine:
    dtype: auto
    eager: false
    kvCacheDtype: auto
    pod:
      resources: {}
      securityContext:
        runAsGroup: 0
        runAsUser: 2000
  gpus:
    fill: false
    mix: lastResort
    nodeSelector:
      pool: routed
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/small
    trustRemoteCode: false
  objective: efficiency
  parallelism: {}
  replicas: 2
  rollout:
    drainSeconds: 60
    maxSurge: auto
    maxUnavailable: 1
    progressDeadlineSeconds: 3600
  routing:
    mode: router
    routerReplicas: 1
  targets: {}
  workload:
    concurrency: 16
    inputTokens: 1024
    outputTokens: 256
status:
  alternatives:
  - 'TP2 on RTX 4090: loads, but serves 1,531 tokens/s per GPU, against 2,395 for TP1'
  - 'TP1 x PP2 on RTX 4090: loads, but serves 1,441 tokens/s per GPU, against 2,395 for TP1'
  - 'TP3 on RTX 4090: loads with pad-heads, pad-feed-forward, pad-vocabulary (+2% per token), but serves 950 tokens/s
    per GPU, against 2,395 for TP1'
  - 'TP1 x PP3 on RTX 4090: loads, but serves 885 tokens/s per GPU, against 2,395 for TP1'
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 2 x (TP1 on RTX 4090)
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: 2 of 2 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-08T01:27:29Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 2
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 0
    replicas: 2
    revision: 1-c01ae663-e3b0c442-e10808d4-a13f364b
    spec:
      auth:
        apiKeySecretRef:
          key: key
          name: api-key
      gpus:
        nodeSelector:
          pool: routed
      model:
        source: test/small
      replicas: 2
      routing:
        mode: router
  layout: 2 x (TP1)
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    source: test/small
  notes: []
  observedGeneration: 1
  placements:
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: routed-0
      pod: routed-5b4ce6-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 2395
    overheadPercent: 0
    remedies: []
    replica: 5b4ce6
    role: both
    state: Ready
    timePerOutputTokenMs: 6.42
    timeToFirstTokenMs: 72.2
    upToDate: true
  - eager: false
    hosts:
    - gpus: 1 x RTX 4090
      node: routed-0
      pod: routed-de970f-0
    kvCacheTokens: 309512
    layers:
    - 16
    layout: TP1
    maxContext: 4096
    outputTokensPerS: 2395
    overheadPercent: 0
    remedies: []
    replica: de970f
    role: both
    state: Ready
    timePerOutputTokenMs: 6.42
    timeToFirstTokenMs: 72.2
    upToDate: true
  readyReplicas: 2
  replicas: 2
  revision: 1-c01ae663-e3b0c442-e10808d4-a13f364b
  selector: shardwright.dev/deployment=routed,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 2
  url: http://routed.test-331214.svc:8000
