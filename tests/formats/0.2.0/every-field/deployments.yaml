apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-02T13:48:00Z'
  generation: 1
  name: paired
  namespace: models
  resourceVersion: '330'
  uid: 6bd9705c-5d5f-4eab-aaf4-58b52a3f7372
spec:
  auth:
    apiKeySecretRef:
      key: token
      name: keys
    networkPolicy: false
  disaggregation:
    connector: mooncake
    decode:
      gpus:
        fill: false
        max: 1
        mix: allow
        nodeSelector:
          pool: a
        products:
        - RTX 4090
        tolerations:
        - effect: NoExecute
          key: team
          operator: Equal
          tolerationSeconds: 30
          value: search
      parallelism:
        data: 1
        expert: false
        pipeline: 1
        tensor: 1
    prefill:
      gpus:
        fill: false
        max: 1
        mix: allow
        nodeSelector:
          pool: a
        products:
        - RTX 4090
        tolerations:
        - effect: NoExecute
          key: team
          operator: Equal
          tolerationSeconds: 30
          value: search
      parallelism:
        data: 1
        expert: false
        pipeline: 1
        tensor: 1
      replicas: 1
  engine:
    args:
    - --seed
    - '1'
    dtype: float16
    eager: true
    env:
    - name: A
      value: $(b)
    - name: B
      valueFrom:
        secretKeyRef:
          key: token
          name: keys
    - name: C
      valueFrom:
        configMapKeyRef:
          key: token
          name: keys
    gpuMemoryUtilization: 0.85
    image: registry.example.com/engine:1
    kvCacheDtype: fp8
    maxNumSeqs: 16
    overrides:
    - args:
      - --seed=2
      env:
      - name: A
        value: $(b)
      - name: B
        valueFrom:
          secretKeyRef:
            key: token
            name: keys
      - name: C
        valueFrom:
          configMapKeyRef:
            key: token
            name: keys
      image: registry.example.com/engine:2
      match:
        products:
        - '4090'
        role: decode
        vendor: nvidia
      pod:
        annotations:
          note: x
        imagePullSecrets:
        - name: pull
        labels:
          team: search
        mounts:
        - claimName: data
          mountPath: /lora
        - configMapName: templates
          mountPath: /templates
        - mountPath: /certs
          secretName: certs
        priorityClassName: high
        resources:
          limits:
            memory: 48Gi
          requests:
            cpu: 2
            memory: 24Gi
        runtimeClassName: nvidia
        securityContext:
          fsGroup: 5
          runAsGroup: 1000
          runAsUser: 1000
          supplementalGroups:
          - 44
        serviceAccountName: default
    pod:
      annotations:
        note: x
      imagePullSecrets:
      - name: pull
      labels:
        team: search
      mounts:
      - claimName: data
        mountPath: /lora
      - configMapName: templates
        mountPath: /templates
      - mountPath: /certs
        secretName: certs
      priorityClassName: high
      resources:
        limits:
          memory: 48Gi
        requests:
          cpu: 2
          memory: 24Gi
      runtimeClassName: nvidia
      securityContext:
        fsGroup: 5
        runAsGroup: 1000
        runAsUser: 1000
        supplementalGroups:
        - 44
      serviceAccountName: default
  gpus:
    fill: false
    max: 8
    mix: allow
    nodeSelector:
      pool: a
    products:
    - RTX 4090
    tolerations:
    - effect: NoExecute
      key: team
      operator: Equal
      tolerationSeconds: 30
      value: search
  mitigations:
    maxOverheadPercent: 12.5
    policy: flagsOnly
  model:
    cache:
      claimName: data
    revision: main
    servedName: chat
    source: test/small
    trustRemoteCode: true
  objective: throughput
  parallelism:
    data: 1
    expert: false
    pipeline: 1
    tensor: 1
  replicas: 1
  rollout:
    drainSeconds: 5
    maxSurge: 2
    maxUnavailable: 0
    progressDeadlineSeconds: 900
  routing:
    mode: router
    routerReplicas: 1
  targets:
    timePerOutputTokenMs: 999.5
    timeToFirstTokenMs: 60000
  workload:
    concurrency: 8
    inputTokens: 512
    maxContext: 2048
    outputTokens: 128
status:
  alternatives: []
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: decode TP1 on RTX 4090, prefill TP1 on RTX 4090
    observedGeneration: 1
    reason: Planned
    status: 'True'
    type: Planned
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: 2 of 2 replicas are serving
    observedGeneration: 1
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: every replica runs the current spec
    observedGeneration: 1
    reason: Complete
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: ''
    observedGeneration: 1
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 2
  lastServed:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    prefillReplicas: 1
    replicas: 1
    revision: 1-1147b8aa-e3b0c442-40d670ac-de7e88e0
    spec:
      auth:
        apiKeySecretRef:
          key: token
          name: keys
        networkPolicy: false
      disaggregation:
        connector: mooncake
        decode:
          gpus:
            max: 1
            mix: allow
            nodeSelector:
              pool: a
            products:
            - RTX 4090
            tolerations:
            - effect: NoExecute
              key: team
              tolerationSeconds: 30
              value: search
          parallelism:
            data: 1
            expert: false
            pipeline: 1
            tensor: 1
        prefill:
          gpus:
            max: 1
            mix: allow
            nodeSelector:
              pool: a
            products:
            - RTX 4090
            tolerations:
            - effect: NoExecute
              key: team
              tolerationSeconds: 30
              value: search
          parallelism:
            data: 1
            expert: false
            pipeline: 1
            tensor: 1
      engine:
        args:
        - --seed
        - '1'
        dtype: float16
        eager: true
        env:
        - name: A
          value: $(b)
        - name: B
          valueFrom:
            secretKeyRef:
              key: token
              name: keys
        - name: C
          valueFrom:
            configMapKeyRef:
              key: token
              name: keys
        gpuMemoryUtilization: 0.85
        image: registry.example.com/engine:1
        kvCacheDtype: fp8
        maxNumSeqs: 16
        overrides:
        - args:
          - --seed=2
          env:
          - name: A
            value: $(b)
          - name: B
            valueFrom:
              secretKeyRef:
                key: token
                name: keys
          - name: C
            valueFrom:
              configMapKeyRef:
                key: token
                name: keys
          image: registry.example.com/engine:2
          match:
            products:
            - '4090'
            role: decode
            vendor: nvidia
          pod:
            annotations:
              note: x
            imagePullSecrets:
            - name: pull
            labels:
              team: search
            mounts:
            - claimName: data
              mountPath: /lora
            - configMapName: templates
              mountPath: /templates
            - mountPath: /certs
              secretName: certs
            priorityClassName: high
            resources:
              limits:
                memory: 48Gi
              requests:
                cpu: '2'
                memory: 24Gi
            runtimeClassName: nvidia
            securityContext:
              fsGroup: 5
              runAsGroup: 1000
              runAsUser: 1000
              supplementalGroups:
              - 44
            serviceAccountName: default
        pod:
          annotations:
            note: x
          imagePullSecrets:
          - name: pull
          labels:
            team: search
          mounts:
          - claimName: data
            mountPath: /lora
          - configMapName: templates
            mountPath: /templates
          - mountPath: /certs
            secretName: certs
          priorityClassName: high
          resources:
            limits:
              memory: 48Gi
            requests:
              cpu: '2'
              memory: 24Gi
          runtimeClassName: nvidia
          securityContext:
            fsGroup: 5
            runAsGroup: 1000
            runAsUser: 1000
            supplementalGroups:
            - 44
          serviceAccountName: default
      gpus:
        max: 8
        mix: allow
        nodeSelector:
          pool: a
        products:
        - RTX 4090
        tolerations:
        - effect: NoExecute
          key: team
          tolerationSeconds: 30
          value: search
      mitigations:
        maxOverheadPercent: 12.5
        policy: flagsOnly
      model:
        cache:
          claimName: data
        revision: main
        servedName: chat
        source: test/small
        trustRemoteCode: true
      objective: throughput
      parallelism:
        data: 1
        expert: false
        pipeline: 1
        tensor: 1
      rollout:
        drainSeconds: 5
        maxSurge: 2
        maxUnavailable: 0
        progressDeadlineSeconds: 900
      routing:
        mode: router
      targets:
        timePerOutputTokenMs: 999.5
        timeToFirstTokenMs: 60000
      workload:
        concurrency: 8
        inputTokens: 512
        maxContext: 2048
        outputTokens: 128
  layout: decode TP1, prefill TP1
  model:
    commit: 0eebf85eb7c99e1ceb64229bd39ed31156fd3fb3
    revision: main
    source: test/small
  notes: []
  observedGeneration: 1
  placements:
  - eager: true
    hosts:
    - gpus: 1 x RTX 4090
      node: a
      pod: paired-4b6163-0
    kvCacheTokens: 566704
    layers:
    - 16
    layout: TP1
    maxContext: 2048
    outputTokensPerS: 1249.1
    overheadPercent: 0
    remedies: []
    replica: 4b6163
    role: decode
    state: Ready
    timePerOutputTokenMs: 6.26
    timeToFirstTokenMs: 25.2
    upToDate: true
  - eager: true
    hosts:
    - gpus: 1 x RTX 4090
      node: a
      pod: paired-cffff0-0
    kvCacheTokens: 566704
    layers:
    - 16
    layout: TP1
    maxContext: 2048
    outputTokensPerS: 10085.1
    overheadPercent: 0
    remedies: []
    replica: cffff0
    role: prefill
    state: Ready
    timePerOutputTokenMs: 0
    timeToFirstTokenMs: 35.4
    upToDate: true
  readyReplicas: 1
  replicas: 1
  revision: 1-1147b8aa-e3b0c442-40d670ac-de7e88e0
  selector: shardwright.dev/deployment=paired,shardwright.dev/leader=true,shardwright.dev/role=decode
  updatedReplicas: 1
  url: http://paired.models.svc:8000
---
apiVersion: shardwright.dev/v1alpha1
kind: ModelDeployment
metadata:
  creationTimestamp: '2027-01-02T13:48:01Z'
  generation: 2
  name: stuck
  namespace: models
  resourceVersion: '374'
  uid: d5cc5212-9e48-44a1-bed0-626635d37ef2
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
      pool: b
  mitigations:
    maxOverheadPercent: 50
    policy: auto
  model:
    source: test/typo
    trustRemoteCode: false
  objective: efficiency
  parallelism:
    pipeline: 2
  replicas: 1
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
  alternatives: []
  attempts: []
  conditions:
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: test/typo is not on the hub, or is private and needs a token (model.tokenSecretRef)
    observedGeneration: 2
    reason: ModelUnreadable
    status: 'False'
    type: Planned
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: 1 of 1 replicas are serving
    observedGeneration: 2
    reason: Serving
    status: 'True'
    type: Ready
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: test/typo is not on the hub, or is private and needs a token (model.tokenSecretRef)
    observedGeneration: 2
    reason: ModelUnreadable
    status: 'False'
    type: Progressing
  - lastTransitionTime: '2027-01-02T13:48:01Z'
    message: ''
    observedGeneration: 2
    reason: Healthy
    status: 'False'
    type: Degraded
  gpus: 2
  lastServed:
    commit: 78248282a9bef600fdffc71d0c8743391a7e4066
    prefillReplicas: 0
    replicas: 1
    revision: 1-35c32edf-e3b0c442-e10808d4-cbe8513d
    spec:
      gpus:
        nodeSelector:
          pool: b
      model:
        source: test/medium
      parallelism:
        pipeline: 2
      routing:
        mode: router
  layout: TP1 x PP2
  notes: []
  observedGeneration: 2
  placements:
  - eager: false
    hosts:
    - gpus: 2 x RTX 4090 (0, 1)
      node: b
      pod: stuck-27c122-0
    kvCacheTokens: 67447
    layers:
    - 28
    - 28
    layout: TP1 x PP2
    maxContext: 4096
    outputTokensPerS: 345
    overheadPercent: 0
    remedies: []
    replica: 27c122
    role: both
    state: Ready
    timePerOutputTokenMs: 45.37
    timeToFirstTokenMs: 462.3
    upToDate: false
  readyReplicas: 1
  replicas: 1
  revision: 1-d7527c4f-e3b0c442-e10808d4-cbe8513d
  selector: shardwright.dev/deployment=stuck,shardwright.dev/leader=true,shardwright.dev/role=both
  updatedReplicas: 0
  url: http://stuck.models.svc:8000
