apiVersion: v1
kind: Pod
metadata:
  name: stuck-27c122-0
  namespace: models
  uid: 4cf8d39c-9392-4fdb-8044-900043279327
  resourceVersion: '338'
  generation: 1
  creationTimestamp: '2027-01-02T13:48:01Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/cohort: 4a285
    shardwright.dev/component: engine
    shardwright.dev/deployment: stuck
    shardwright.dev/leader: 'true'
    shardwright.dev/replica: 27c122
    shardwright.dev/role: both
  annotations:
    shardwright.dev/assignment: '{"model":"test/medium","revision":"78248282a9bef600fdffc71d0c8743391a7e4066","servedName":"test/medium","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":2,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":28,"gpus":[{"node":"b","index":0,"product":"RTX
      4090","pciAddress":"0000:01:00.0","uuid":"GPU-66672c44-849e-5784-b70a-bb2681debd36","exact":true}]},{"layers":28,"gpus":[{"node":"b","index":1,"product":"RTX
      4090","pciAddress":"0000:02:00.0","uuid":"GPU-f34112e3-c8bd-5687-becd-d3742feda3b2","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":256,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":15156166656,"kvCacheBytes":7748382228,"kvCacheTokens":67447,"stages":[{"layers":28,"fits":true,"memoryBytes":25253904384,"weightBytes":15156166656,"loadPeakBytes":15156166656,"workingBytes":329043148,"kvCacheBytes":7748382228,"kvCacheTokens":67560,"hostMemoryBytes":6442450944},{"layers":28,"fits":true,"memoryBytes":25253904384,"weightBytes":15156166656,"loadPeakBytes":15156166656,"workingBytes":342052044,"kvCacheBytes":7735373332,"kvCacheTokens":67447,"hostMemoryBytes":3221225472}],"timeToFirstTokenMs":462.28562579619745,"timePerOutputTokenMs":45.36764193209387,"outputTokensPerS":344.98404476652,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"b"}'
    shardwright.dev/hosts: '1'
    shardwright.dev/model: test/medium@
    shardwright.dev/revision: 1-35c32edf-e3b0c442-e10808d4-cbe8513d
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: stuck
    uid: d5cc5212-9e48-44a1-bed0-626635d37ef2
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
    image: localhost/shardwright/engine-cuda:0.2.0
    command:
    - shardwright
    - launch
    ports:
    - name: http
      containerPort: 8000
      protocol: TCP
    env:
    - name: HF_ENDPOINT
      value: http://127.0.0.1:39289
    - name: SHARDWRIGHT_POD_IP
      valueFrom:
        fieldRef:
          apiVersion: v1
          fieldPath: status.podIP
    - name: SHARDWRIGHT_ASSIGNMENT
      value: '{"model":"test/medium","revision":"78248282a9bef600fdffc71d0c8743391a7e4066","servedName":"test/medium","trustRemoteCode":false,"args":[],"drainSeconds":60,"version":1,"replica":{"layout":{"tensor":1,"pipeline":2,"data":1,"expert":false},"role":"both","vendor":"nvidia","stages":[{"layers":28,"gpus":[{"node":"b","index":0,"product":"RTX
        4090","pciAddress":"0000:01:00.0","uuid":"GPU-66672c44-849e-5784-b70a-bb2681debd36","exact":true}]},{"layers":28,"gpus":[{"node":"b","index":1,"product":"RTX
        4090","pciAddress":"0000:02:00.0","uuid":"GPU-f34112e3-c8bd-5687-becd-d3742feda3b2","exact":true}]}],"engine":{"dtype":"bfloat16","kvCacheDtype":"auto","blockSize":64,"maxContext":4096,"maxNumSeqs":64,"maxNumBatchedTokens":256,"gpuMemoryUtilization":0.92,"eager":false},"patch":{"version":1,"vllm":"0.36.0","architecture":"LlamaForCausalLM","tensor":1,"remedies":[]},"findings":[],"overheadPercent":0.0,"estimate":{"fits":true,"weightBytes":15156166656,"kvCacheBytes":7748382228,"kvCacheTokens":67447,"stages":[{"layers":28,"fits":true,"memoryBytes":25253904384,"weightBytes":15156166656,"loadPeakBytes":15156166656,"workingBytes":329043148,"kvCacheBytes":7748382228,"kvCacheTokens":67560,"hostMemoryBytes":6442450944},{"layers":28,"fits":true,"memoryBytes":25253904384,"weightBytes":15156166656,"loadPeakBytes":15156166656,"workingBytes":342052044,"kvCacheBytes":7735373332,"kvCacheTokens":67447,"hostMemoryBytes":3221225472}],"timeToFirstTokenMs":462.28562579619745,"timePerOutputTokenMs":45.36764193209387,"outputTokensPerS":344.98404476652,"queuedRequests":0,"links":"published","rough":false},"spareGpus":[]},"node":"b"}'
    resources:
      limits:
        nvidia.com/gpu: '2'
      requests:
        cpu: 750m
        ephemeral-storage: 28908Mi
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
    pool: b
  serviceAccountName: default
  serviceAccount: default
  automountServiceAccountToken: false
  nodeName: b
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
            - b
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
    lastTransitionTime: '2027-01-02T13:48:01Z'
  - type: ContainersReady
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-02T13:48:01Z'
  - type: Ready
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-02T13:48:01Z'
  - type: PodScheduled
    status: 'True'
    lastProbeTime: null
    lastTransitionTime: '2027-01-02T13:48:01Z'
  hostIP: 127.0.0.1
  podIP: 198.18.0.5
  podIPs:
  - ip: 198.18.0.5
  startTime: '2027-01-02T13:48:01Z'
  containerStatuses:
  - name: engine
    state:
      running:
        startedAt: '2027-01-02T13:48:01Z'
    lastState: {}
    ready: true
    restartCount: 0
    image: localhost/shardwright/engine-cuda:0.2.0
    imageID: ''
    started: true
  qosClass: Burstable
