# As release 0.3.0 and the API server stored them.
apiVersion: v1
kind: Pod
metadata:
  name: padded-4a6a80-0
  namespace: test-331214
  uid: c9512245-4706-48cd-a4ea-b1fa4f571206
  resourceVersion: '381'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 4540c
    shardwright.dev/component: engine
    shardwright.dev/deployment: padded
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: 4a6a80
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":3,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"padded-0","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-ccc5f6c3-6639-55e3-a383-f5cfbbf4fdb7","exact":true},{"node":"padded-0","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-9d4cc2f2-474e-5efa-b860-ca775699505b","exact":true},{"node":"padded-0","index":2,"product":"RTX
      4090","pciAddress":"0000:03:00.0","uuid":"GPU-d9330267-5769-550e-b3ab-0e9de57f3c0b","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":3,"remedies":[{"name":"pad-heads","kind":"plugin","summary":"pad
      32 query and 8 KV heads to 36 and 9","cost":{"extraBytes":27962032,"timeFactor":1.0235,"reason":"each rank
      reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":2731,"extraCollectives":0},"args":[],"before":{"heads":32,"kv_heads":8,"head_dim":128},"after":{"heads":36,"kv_heads":9,"head_dim":128,"kv_copies":1}},{"name":"pad-feed-forward","kind":"plugin","summary":"pad
      the feed-forward width from 8192 to 8256","cost":{"extraBytes":4194304,"timeFactor":1.0013,"reason":"each
      rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"width":8192},"after":{"width":8256}},{"name":"pad-vocabulary","kind":"plugin","summary":"pad
      the vocabulary from 32000 to 32064 rows, which are never sampled","cost":{"extraBytes":174762,"timeFactor":1.0,"reason":"each
      rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"rows":32000},"after":{"rows":32064}}]},"findings":[{"constraint":"query-heads","message":"32
      attention heads do not divide by TP 3","remedy":{"name":"pad-heads","kind":"plugin","summary":"pad 32 query
      and 8 KV heads to 36 and 9","cost":{"extraBytes":27962032,"timeFactor":1.0235,"reason":"each rank reads and
      multiplies the padding as it does the rest","extraCacheBytesPerToken":2731,"extraCollectives":0},"args":[],"before":{"heads":32,"kv_heads":8,"head_dim":128},"after":{"heads":36,"kv_heads":9,"head_dim":128,"kv_copies":1}}},{"constraint":"feed-forward-width","message":"the
      feed-forward width 8192 does not divide by TP 3","remedy":{"name":"pad-feed-forward","kind":"plugin","summary":"pad
      the feed-forward width from 8192 to 8256","cost":{"extraBytes":4194304,"timeFactor":1.0013,"reason":"each
      rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"width":8192},"after":{"width":8256}}},{"constraint":"vocabulary","message":"the
      vocabulary''s 32000 rows do not divide by TP 3","remedy":{"name":"pad-vocabulary","kind":"plugin","summary":"pad
      the vocabulary from 32000 to 32064 rows, which are never sampled","cost":{"extraBytes":174762,"timeFactor":1.0,"reason":"each
      rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"rows":32000},"after":{"rows":32064}}}],"overheadPercent":2.48,"estimate":{"fits":true,"weightBytes":881459200,"kvCacheBytes":21531451719,"kvCacheTokens":876117,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":881459200,"loadPeakBytes":881459200,"workingBytes":820681113,"kvCacheBytes":21531451719,"kvCacheTokens":876117,"hostMemoryBytes":4294967296}],"timeToFirstTokenMs":78.97485599325158,"timePerOutputTokenMs":5.324324247986641,"outputTokensPerS":2851.022507246636,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"padded-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-86d625b3-e3b0c442-e10808d4-6cccb011
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: padded
    uid: 8237c1b0-4228-41cf-82a9-31a35b02e5bc
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 2Gi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":3,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"padded-0","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-ccc5f6c3-6639-55e3-a383-f5cfbbf4fdb7","exact":true},{"node":"padded-0","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-9d4cc2f2-474e-5efa-b860-ca775699505b","exact":true},{"node":"padded-0","index":2,"product":"RTX
        4090","pciAddress":"0000:03:00.0","uuid":"GPU-d9330267-5769-550e-b3ab-0e9de57f3c0b","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":3,"remedies":[{"name":"pad-heads","kind":"plugin","summary":"pad
        32 query and 8 KV heads to 36 and 9","cost":{"extraBytes":27962032,"timeFactor":1.0235,"reason":"each rank
        reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":2731,"extraCollectives":0},"args":[],"before":{"heads":32,"kv_heads":8,"head_dim":128},"after":{"heads":36,"kv_heads":9,"head_dim":128,"kv_copies":1}},{"name":"pad-feed-forward","kind":"plugin","summary":"pad
        the feed-forward width from 8192 to 8256","cost":{"extraBytes":4194304,"timeFactor":1.0013,"reason":"each
        rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"width":8192},"after":{"width":8256}},{"name":"pad-vocabulary","kind":"plugin","summary":"pad
        the vocabulary from 32000 to 32064 rows, which are never sampled","cost":{"extraBytes":174762,"timeFactor":1.0,"reason":"each
        rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"rows":32000},"after":{"rows":32064}}]},"findings":[{"constraint":"query-heads","message":"32
        attention heads do not divide by TP 3","remedy":{"name":"pad-heads","kind":"plugin","summary":"pad 32 query
        and 8 KV heads to 36 and 9","cost":{"extraBytes":27962032,"timeFactor":1.0235,"reason":"each rank reads
        and multiplies the padding as it does the rest","extraCacheBytesPerToken":2731,"extraCollectives":0},"args":[],"before":{"heads":32,"kv_heads":8,"head_dim":128},"after":{"heads":36,"kv_heads":9,"head_dim":128,"kv_copies":1}}},{"constraint":"feed-forward-width","message":"the
        feed-forward width 8192 does not divide by TP 3","remedy":{"name":"pad-feed-forward","kind":"plugin","summary":"pad
        the feed-forward width from 8192 to 8256","cost":{"extraBytes":4194304,"timeFactor":1.0013,"reason":"each
        rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"width":8192},"after":{"width":8256}}},{"constraint":"vocabulary","message":"the
        vocabulary''s 32000 rows do not divide by TP 3","remedy":{"name":"pad-vocabulary","kind":"plugin","summary":"pad
        the vocabulary from 32000 to 32064 rows, which are never sampled","cost":{"extraBytes":174762,"timeFactor":1.0,"reason":"each
        rank reads and multiplies the padding as it does the rest","extraCacheBytesPerToken":0,"extraCollectives":0},"args":[],"before":{"rows":32000},"after":{"rows":32064}}}],"overheadPercent":2.48,"estimate":{"fits":true,"weightBytes":881459200,"kvCacheBytes":21531451719,"kvCacheTokens":876117,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":881459200,"loadPeakBytes":881459200,"workingBytes":820681113,"kvCacheBytes":21531451719,"kvCacheTokens":876117,"hostMemoryBytes":4294967296}],"timeToFirstTokenMs":78.97485599325158,"timePerOutputTokenMs":5.324324247986641,"outputTokensPerS":2851.022507246636,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"padded-0"}'
    resources:
      limits:
        nvidia.com/gpu: '3'
      requests:
        cpu: '1'
        ephemeral-storage: 2521Mi
        memory: 12Gi
        nvidia.com/gpu: '3'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: padded
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: padded-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - padded-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.9
  podIPs:
  - ip: 198.18.0.9
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: multi-node-d8105a-0
  namespace: test-331214
  uid: 7b716509-becf-425c-b01e-7065273134b2
  resourceVersion: '421'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 39da1
    shardwright.dev/component: engine
    shardwright.dev/deployment: multi-node
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: d8105a
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/large","revision":"f5be024d6c9d9e8ae52f5258331bf72067a14ac3","servedName":"test/large","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":2,"pipeline":2,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":44,"gpus":[{"node":"multi-node-0","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-3da0364d-3452-553c-9ab5-339b282d0a90","exact":true},{"node":"multi-node-0","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-ca944208-0e0a-5027-980b-a7ca411d0713","exact":true}]},{"layers":44,"gpus":[{"node":"multi-node-1","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-cdbfc325-7620-5c35-91ca-12839546d659","exact":true},{"node":"multi-node-1","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-dbf365c7-7dee-552a-b643-3a36b6acf156","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":256,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":2,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":18958508032,"kvCacheBytes":3419996487,"kvCacheTokens":37734,"stages":[{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":855087513,"kvCacheBytes":3419996487,"kvCacheTokens":37952,"hostMemoryBytes":4831838208},{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":874781081,"kvCacheBytes":3400302919,"kvCacheTokens":37734,"hostMemoryBytes":3221225472}],"timeToFirstTokenMs":895.7909756205601,"timePerOutputTokenMs":71.38053786160476,"outputTokensPerS":218.25137273736593,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"multi-node-0","leader":"multi-node-d8105a-0.multi-node-ranks.test-331214.svc"}'
    shardwright.dev/hosts: '2'
    shardwright.dev/model: test/large@
    shardwright.dev/revision: 1-861eb364-e3b0c442-e10808d4-451ddad4
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: multi-node
    uid: 3f31bc04-ec8b-4fbe-aef7-98ba56ed4fac
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1536Mi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/large","revision":"f5be024d6c9d9e8ae52f5258331bf72067a14ac3","servedName":"test/large","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":2,"pipeline":2,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":44,"gpus":[{"node":"multi-node-0","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-3da0364d-3452-553c-9ab5-339b282d0a90","exact":true},{"node":"multi-node-0","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-ca944208-0e0a-5027-980b-a7ca411d0713","exact":true}]},{"layers":44,"gpus":[{"node":"multi-node-1","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-cdbfc325-7620-5c35-91ca-12839546d659","exact":true},{"node":"multi-node-1","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-dbf365c7-7dee-552a-b643-3a36b6acf156","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":256,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":2,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":18958508032,"kvCacheBytes":3419996487,"kvCacheTokens":37734,"stages":[{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":855087513,"kvCacheBytes":3419996487,"kvCacheTokens":37952,"hostMemoryBytes":4831838208},{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":874781081,"kvCacheBytes":3400302919,"kvCacheTokens":37734,"hostMemoryBytes":3221225472}],"timeToFirstTokenMs":895.7909756205601,"timePerOutputTokenMs":71.38053786160476,"outputTokensPerS":218.25137273736593,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"multi-node-0","leader":"multi-node-d8105a-0.multi-node-ranks.test-331214.svc"}'
    resources:
      limits:
        nvidia.com/gpu: '2'
      requests:
        cpu: 750m
        ephemeral-storage: 72320Mi
        memory: 9Gi
        nvidia.com/gpu: '2'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: multi-node
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: multi-node-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  hostname: multi-node-d8105a-0
  subdomain: multi-node-ranks
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - multi-node-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.13
  podIPs:
  - ip: 198.18.0.13
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: multi-node-d8105a-1
  namespace: test-331214
  uid: 1fb1582c-fee2-428d-b9d9-13549a55017d
  resourceVersion: '422'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 39da1
    shardwright.dev/component: engine
    shardwright.dev/deployment: multi-node
    shardwright.dev/leader: 'false'
    shardwright.dev/replica: d8105a
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/large","revision":"f5be024d6c9d9e8ae52f5258331bf72067a14ac3","servedName":"test/large","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":2,"pipeline":2,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":44,"gpus":[{"node":"multi-node-0","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-3da0364d-3452-553c-9ab5-339b282d0a90","exact":true},{"node":"multi-node-0","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-ca944208-0e0a-5027-980b-a7ca411d0713","exact":true}]},{"layers":44,"gpus":[{"node":"multi-node-1","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-cdbfc325-7620-5c35-91ca-12839546d659","exact":true},{"node":"multi-node-1","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-dbf365c7-7dee-552a-b643-3a36b6acf156","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":256,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":2,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":18958508032,"kvCacheBytes":3419996487,"kvCacheTokens":37734,"stages":[{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":855087513,"kvCacheBytes":3419996487,"kvCacheTokens":37952,"hostMemoryBytes":4831838208},{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":874781081,"kvCacheBytes":3400302919,"kvCacheTokens":37734,"hostMemoryBytes":3221225472}],"timeToFirstTokenMs":895.7909756205601,"timePerOutputTokenMs":71.38053786160476,"outputTokensPerS":218.25137273736593,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"multi-node-1","leader":"multi-node-d8105a-0.multi-node-ranks.test-331214.svc"}'
    shardwright.dev/hosts: '2'
    shardwright.dev/model: test/large@
    shardwright.dev/revision: 1-861eb364-e3b0c442-e10808d4-451ddad4
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: multi-node
    uid: 3f31bc04-ec8b-4fbe-aef7-98ba56ed4fac
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1536Mi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/large","revision":"f5be024d6c9d9e8ae52f5258331bf72067a14ac3","servedName":"test/large","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":2,"pipeline":2,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":44,"gpus":[{"node":"multi-node-0","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-3da0364d-3452-553c-9ab5-339b282d0a90","exact":true},{"node":"multi-node-0","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-ca944208-0e0a-5027-980b-a7ca411d0713","exact":true}]},{"layers":44,"gpus":[{"node":"multi-node-1","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-cdbfc325-7620-5c35-91ca-12839546d659","exact":true},{"node":"multi-node-1","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-dbf365c7-7dee-552a-b643-3a36b6acf156","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":256,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":2,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":18958508032,"kvCacheBytes":3419996487,"kvCacheTokens":37734,"stages":[{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":855087513,"kvCacheBytes":3419996487,"kvCacheTokens":37952,"hostMemoryBytes":4831838208},{"layers":44,"fits":true,"memoryBytes":25253904384,"weightBytes":18958508032,"loadPeakBytes":18958508032,"workingBytes":874781081,"kvCacheBytes":3400302919,"kvCacheTokens":37734,"hostMemoryBytes":3221225472}],"timeToFirstTokenMs":895.7909756205601,"timePerOutputTokenMs":71.38053786160476,"outputTokensPerS":218.25137273736593,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"multi-node-1","leader":"multi-node-d8105a-0.multi-node-ranks.test-331214.svc"}'
    resources:
      limits:
        nvidia.com/gpu: '2'
      requests:
        cpu: 750m
        ephemeral-storage: 72320Mi
        memory: 6Gi
        nvidia.com/gpu: '2'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: multi-node
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: multi-node-1
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  hostname: multi-node-d8105a-1
  subdomain: multi-node-ranks
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - multi-node-1
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.14
  podIPs:
  - ip: 198.18.0.14
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: disaggregated-7bef3d-0
  namespace: test-331214
  uid: d3acd9c3-d716-4096-ab11-2509a2c7d0b2
  resourceVersion: '350'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 60f72
    shardwright.dev/component: engine
    shardwright.dev/deployment: disaggregated
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: 7bef3d
    shardwright.dev/role: prefill
  annotations:
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"connector":"nixl","args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"prefill","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"disaggregated-0","index":2,"product":"RTX
      4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false,"attentionBackend":"FLASH_ATTN"},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":60.88223603460872,"timePerOutputTokenMs":0.0,"outputTokensPerS":9910.322242369184,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"disaggregated-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-5862d5b8-e3b0c442-e10808d4-6a11c564
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: disaggregated
    uid: 96ccdcd5-f272-4df2-83cc-d556fdbcb361
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1Gi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: VLLM_API_KEY
      valueFrom:
        secretKeyRef:
          name: api-key
          key: key
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"connector":"nixl","args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"prefill","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"disaggregated-0","index":2,"product":"RTX
        4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false,"attentionBackend":"FLASH_ATTN"},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":60.88223603460872,"timePerOutputTokenMs":0.0,"outputTokensPerS":9910.322242369184,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"disaggregated-0"}'
    resources:
      limits:
        nvidia.com/gpu: '1'
      requests:
        cpu: 500m
        ephemeral-storage: 2427Mi
        memory: 6Gi
        nvidia.com/gpu: '1'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: disaggregated
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: disaggregated-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - disaggregated-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.5
  podIPs:
  - ip: 198.18.0.5
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: disaggregated-e468c0-0
  namespace: test-331214
  uid: ececa3d7-fda6-465b-b689-13c3184a9b00
  resourceVersion: '360'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 60f72
    shardwright.dev/component: engine
    shardwright.dev/deployment: disaggregated
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: e468c0
    shardwright.dev/role: decode
  annotations:
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"connector":"nixl","args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"decode","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"disaggregated-0","index":0,"product":"RTX
      4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false,"attentionBackend":"FLASH_ATTN"},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":22.677861812475932,"timePerOutputTokenMs":5.105343239122063,"outputTokensPerS":3092.3934353096715,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"disaggregated-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-5862d5b8-e3b0c442-e10808d4-6a11c564
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: disaggregated
    uid: 96ccdcd5-f272-4df2-83cc-d556fdbcb361
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1Gi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: VLLM_API_KEY
      valueFrom:
        secretKeyRef:
          name: api-key
          key: key
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"connector":"nixl","args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"decode","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"disaggregated-0","index":0,"product":"RTX
        4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false,"attentionBackend":"FLASH_ATTN"},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":22.677861812475932,"timePerOutputTokenMs":5.105343239122063,"outputTokensPerS":3092.3934353096715,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"disaggregated-0"}'
    resources:
      limits:
        nvidia.com/gpu: '1'
      requests:
        cpu: 500m
        ephemeral-storage: 2427Mi
        memory: 6Gi
        nvidia.com/gpu: '1'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: disaggregated
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: disaggregated-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - disaggregated-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.6
  podIPs:
  - ip: 198.18.0.6
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: fill-f6ce70-0
  namespace: test-331214
  uid: e08d4dc3-4435-4ede-8665-d6e449d7f2eb
  resourceVersion: '419'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 5c0db
    shardwright.dev/component: engine
    shardwright.dev/deployment: fill
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: f6ce70
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"fill-0","index":1,"product":"RTX
      4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":72.15999068848187,"timePerOutputTokenMs":6.423788717379491,"outputTokensPerS":2395.00494547442,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"fill-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-86d625b3-e3b0c442-e10808d4-7e031282
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: fill
    uid: dc7d84ba-4dd1-4009-a443-70af298a5744
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1Gi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"fill-0","index":1,"product":"RTX
        4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":72.15999068848187,"timePerOutputTokenMs":6.423788717379491,"outputTokensPerS":2395.00494547442,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"fill-0"}'
    resources:
      limits:
        nvidia.com/gpu: '1'
      requests:
        cpu: 500m
        ephemeral-storage: 2427Mi
        memory: 6Gi
        nvidia.com/gpu: '1'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: fill
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: fill-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - fill-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.12
  podIPs:
  - ip: 198.18.0.12
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: routed-de970f-0
  namespace: test-331214
  uid: 7d934be0-df49-48ae-afad-f7e47e328fe8
  resourceVersion: '359'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: e25e7
    shardwright.dev/component: engine
    shardwright.dev/deployment: routed
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: de970f
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"routed-0","index":0,"product":"RTX
      4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":72.15999068848187,"timePerOutputTokenMs":6.423788717379491,"outputTokensPerS":2395.00494547442,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"routed-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-c01ae663-e3b0c442-e10808d4-a13f364b
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: routed
    uid: 2e923707-5ccd-415e-af13-bd843e51690d
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1Gi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: VLLM_API_KEY
      valueFrom:
        secretKeyRef:
          name: api-key
          key: key
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"routed-0","index":0,"product":"RTX
        4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":404344012,"kvCacheBytes":20284222996,"kvCacheTokens":309512,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":72.15999068848187,"timePerOutputTokenMs":6.423788717379491,"outputTokensPerS":2395.00494547442,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"routed-0"}'
    resources:
      limits:
        nvidia.com/gpu: '1'
      requests:
        cpu: 500m
        ephemeral-storage: 2427Mi
        memory: 6Gi
        nvidia.com/gpu: '1'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: routed
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: routed-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - routed-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.7
  podIPs:
  - ip: 198.18.0.7
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: dra-79648f-0
  namespace: test-331214
  uid: 07a405dc-46cc-492e-bfa6-016501e4cafe
  resourceVersion: '372'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 76ecf
    shardwright.dev/component: engine
    shardwright.dev/deployment: dra
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: 79648f
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":2,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"dra-0","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-aa780fb6-bae2-53bd-ac62-18f4a5805ecf","exact":true},{"node":"dra-0","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-3112c585-4c05-504d-8f4b-74fadddf179f","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":2,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":1273102336,"kvCacheBytes":21123293511,"kvCacheTokens":644631,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":1273102336,"loadPeakBytes":1273102336,"workingBytes":837196185,"kvCacheBytes":21123293511,"kvCacheTokens":644631,"hostMemoryBytes":4831838208}],"timeToFirstTokenMs":64.10091484591179,"timePerOutputTokenMs":4.992924792840492,"outputTokensPerS":3062.8953818631917,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"dra-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-86d625b3-e3b0c442-e10808d4-17fa093d
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: dra
    uid: 97b21ae9-44be-4500-84af-cd64b33318f9
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1536Mi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":2,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"dra-0","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-aa780fb6-bae2-53bd-ac62-18f4a5805ecf","exact":true},{"node":"dra-0","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-3112c585-4c05-504d-8f4b-74fadddf179f","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":2,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":1273102336,"kvCacheBytes":21123293511,"kvCacheTokens":644631,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":1273102336,"loadPeakBytes":1273102336,"workingBytes":837196185,"kvCacheBytes":21123293511,"kvCacheTokens":644631,"hostMemoryBytes":4831838208}],"timeToFirstTokenMs":64.10091484591179,"timePerOutputTokenMs":4.992924792840492,"outputTokensPerS":3062.8953818631917,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"dra-0"}'
    resources:
      requests:
        cpu: 750m
        ephemeral-storage: 2428Mi
        memory: 9Gi
      claims:
      - name: gpus
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: dra
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: dra-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - dra-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
  resourceClaims:
  - name: gpus
    resourceClaimName: dra-79648f-0
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.8
  podIPs:
  - ip: 198.18.0.8
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
---
apiVersion: v1
kind: Pod
metadata:
  name: replanned-161bb8-0
  namespace: test-331214
  uid: 1870df17-deb7-4910-8473-26791631c9f9
  resourceVersion: '451'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 9624a
    shardwright.dev/component: engine
    shardwright.dev/deployment: replanned
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: 161bb8
    shardwright.dev/role: both
  annotations:
    shardwright.dev/after: 35daab
    shardwright.dev/assignment: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"replanned-0","index":0,"product":"RTX
      4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":16,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.85,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":18550905241,"kvCacheTokens":283064,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":369888460,"kvCacheBytes":18550905241,"kvCacheTokens":283064,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":72.15999068848187,"timePerOutputTokenMs":6.423788717379491,"outputTokensPerS":2395.00494547442,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"replanned-0"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/small@
    shardwright.dev/revision: 1-86d625b3-e3b0c442-e10808d4-105e5dcc
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: replanned
    uid: bdd74ce3-b30b-4340-82b2-7c2603293451
    controller: true
spec:
  volumes:
  - name: volume-0
    emptyDir: {}
  - name: volume-1
    emptyDir:
      medium: Memory
      sizeLimit: 1Gi
  containers:
  - name: engine
    image: localhost/shardwright/engine-cuda:0.3.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:38519
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/small","revision":"0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3","servedName":"test/small","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":1,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":16,"gpus":[{"node":"replanned-0","index":0,"product":"RTX
        4090","exact":false}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":16,"maxNumBatchedTokens":2048,"gpuMemoryUtilization":0.85,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":2545025024,"kvCacheBytes":18550905241,"kvCacheTokens":283064,"stages":[{"layers":16,"fits":true,"memoryBytes":25253904384,"weightBytes":2545025024,"loadPeakBytes":2545025024,"workingBytes":369888460,"kvCacheBytes":18550905241,"kvCacheTokens":283064,"hostMemoryBytes":6442450944}],"timeToFirstTokenMs":72.15999068848187,"timePerOutputTokenMs":6.423788717379491,"outputTokensPerS":2395.00494547442,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"replanned-0"}'
    resources:
      limits:
        nvidia.com/gpu: '1'
      requests:
        cpu: 500m
        ephemeral-storage: 2427Mi
        memory: 6Gi
        nvidia.com/gpu: '1'
    volumeMounts:
    - name: volume-0
      mountPath: /tmp
    - name: volume-1
      mountPath: /dev/shm
    livenessProbe:
      httpGet:
        path: /live
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 24
    readinessProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 3
    startupProbe:
      httpGet:
        path: /ready
        port: 8001
        scheme: HTTP
      timeoutSeconds: 5
      periodSeconds: 5
      successThreshold: 1
      failureThreshold: 2880
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: FallbackToLogsOnError
    imagePullPolicy: IfNotPresent
    securityContext:
      capabilities:
        drop:
        - ALL
      allowPrivilegeEscalation: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 105
  dnsPolicy: ClusterFirst
  nodeSelector:
    pool: replanned
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: replanned-0
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    runAsNonRoot: true
    seccompProfile:
      type: RuntimeDefault
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values:
            - replanned-0
  schedulerName: default-scheduler
  tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: amd.com/gpu
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/xe
    operator: Exists
    effect: NoSchedule
  - key: gpu.intel.com/i915
    operator: Exists
    effect: NoSchedule
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  - key: node.kubernetes.io/unreachable
    operator: Exists
    effect: NoExecute
    tolerationSeconds: 300
  priority: 0
  enableServiceLinks: false
  preemptionPolicy: PreemptLowerPriority
status:
  phase: Running
  conditions:
  - type: Initialized
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-08T01:27:29Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.15
  podIPs:
  - ip: 198.18.0.15
  startTime: '2027-01-08T01:27:29Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-08T01:27:29Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.3.0
    imageID: ''
    started: true
  qosClass: Burstable
