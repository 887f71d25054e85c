# As release 0.3.0 and the API server stored them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disaggregated-router-60f72
  namespace: test-331214
  uid: f0f7a02a-e877-461e-90a3-08c0c9863f80
  resourceVersion: '510'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/deployment: disaggregated
  annotations:
    deployment.kubernetes.io/revision: '1'
    shardwright.dev/digest: a97211fc
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: disaggregated
    uid: 96ccdcd5-f272-4df2-83cc-d556fdbcb361
    controller: true
spec:
  replicas: 1
  selector:
    matchLabels:
      shardwright.dev/cohort: 60f72
      shardwright.dev/component: router
      shardwright.dev/deployment: disaggregated
  template:
    metadata:
      labels:
        shardwright.dev/cohort: 60f72
        shardwright.dev/component: router
        shardwright.dev/deployment: disaggregated
    spec:
      containers:
      - name: router
        image: vllm/vllm-router:v0.1.17
        command:
        - sh
        - -c
        - KEY=$$(printf %s "$$KEY" | tr -d "\r"); OPENAI_API_KEY=$$KEY exec vllm-router --api-key="$$KEY" "$$@"
        - sh
        args:
        - --host
        - 127.0.0.1
        - --port
        - '8001'
        - --prometheus-host
        - 0.0.0.0
        - --prometheus-port
        - '29000'
        - --policy
        - power_of_two
        - --log-level
        - error
        - --worker-startup-check-interval
        - '1'
        - --health-check-interval-secs
        - '5'
        - --worker-startup-timeout-secs
        - '30'
        - --request-timeout-secs
        - '86400'
        - --vllm-pd-disaggregation
        - --kv-connector
        - nixl
        - --service-discovery
        - --service-discovery-port
        - '8000'
        - --service-discovery-namespace
        - test-331214
        - --prefill-selector
        - shardwright.dev/deployment=disaggregated
        - shardwright.dev/leader=true
        - shardwright.dev/role=prefill
        - shardwright.dev/cohort=60f72
        - --decode-selector
        - shardwright.dev/deployment=disaggregated
        - shardwright.dev/leader=true
        - shardwright.dev/role=decode
        - shardwright.dev/cohort=60f72
        ports:
        - name: metrics
          containerPort: 29000
          protocol: TCP
        env:
        - name: KEY
          valueFrom:
            secretKeyRef:
              name: api-key
              key: key
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 100m
            memory: 128Mi
        lifecycle:
          preStop:
            sleep:
              seconds: 6
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: File
        imagePullPolicy: IfNotPresent
        securityContext:
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
      - name: gate
        image: localhost/shardwright/operator:0.3.0
        command:
        - python3
        - -m
        - shardwright.controller.gate
        - '8001'
        - shardwright.dev/deployment=disaggregated,shardwright.dev/leader=true
        ports:
        - name: http
          containerPort: 8000
          protocol: TCP
        env:
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              name: api-key
              key: key
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 100m
            memory: 128Mi
        livenessProbe:
          tcpSocket:
            port: 8000
          timeoutSeconds: 10
          periodSeconds: 2
          successThreshold: 1
          failureThreshold: 30
        readinessProbe:
          httpGet:
            path: /readiness
            port: 8000
            scheme: HTTP
          timeoutSeconds: 10
          periodSeconds: 2
          successThreshold: 1
          failureThreshold: 3
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: File
        imagePullPolicy: IfNotPresent
        securityContext:
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
      restartPolicy: Always
      terminationGracePeriodSeconds: 66
      dnsPolicy: ClusterFirst
      serviceAccountName: disaggregated-router
      serviceAccount: disaggregated-router
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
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
      enableServiceLinks: false
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  revisionHistoryLimit: 1
  progressDeadlineSeconds: 600
status:
  observedGeneration: 1
  replicas: 1
  updatedReplicas: 1
  readyReplicas: 1
  availableReplicas: 1
  conditions:
  - type: Available
    status: 'True'
    lastUpdateTime: '2027-01-08T01:27:29Z'
    lastTransitionTime: '2027-01-08T01:27:29Z'
    reason: MinimumReplicasAvailable
    message: Deployment has minimum availability.
  - type: Progressing
    status: 'True'
    lastUpdateTime: '2027-01-08T01:27:29Z'
    lastTransitionTime: '2027-01-08T01:27:29Z'
    reason: NewReplicaSetAvailable
    message: ReplicaSet "disaggregated-router-60f72-66f946db9" has successfully progressed.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: routed-router
  namespace: test-331214
  uid: 4f84122c-11fe-4644-88c2-bd2f5cee5102
  resourceVersion: '508'
  generation: 1
  creationTimestamp: '2027-01-08T01:27:29Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/deployment: routed
  annotations:
    deployment.kubernetes.io/revision: '1'
    shardwright.dev/digest: fca86dc6
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: routed
    uid: 2e923707-5ccd-415e-af13-bd843e51690d
    controller: true
spec:
  replicas: 1
  selector:
    matchLabels:
      shardwright.dev/cohort: all
      shardwright.dev/component: router
      shardwright.dev/deployment: routed
  template:
    metadata:
      labels:
        shardwright.dev/cohort: all
        shardwright.dev/component: router
        shardwright.dev/deployment: routed
    spec:
      containers:
      - name: router
        image: vllm/vllm-router:v0.1.17
        command:
        - sh
        - -c
        - KEY=$$(printf %s "$$KEY" | tr -d "\r"); OPENAI_API_KEY=$$KEY exec vllm-router --api-key="$$KEY" "$$@"
        - sh
        args:
        - --host
        - 127.0.0.1
        - --port
        - '8001'
        - --prometheus-host
        - 0.0.0.0
        - --prometheus-port
        - '29000'
        - --policy
        - power_of_two
        - --log-level
        - error
        - --worker-startup-check-interval
        - '1'
        - --health-check-interval-secs
        - '5'
        - --worker-startup-timeout-secs
        - '30'
        - --request-timeout-secs
        - '86400'
        - --service-discovery
        - --service-discovery-port
        - '8000'
        - --service-discovery-namespace
        - test-331214
        - --selector
        - shardwright.dev/deployment=routed
        - shardwright.dev/leader=true
        - shardwright.dev/role=both
        ports:
        - name: metrics
          containerPort: 29000
          protocol: TCP
        env:
        - name: KEY
          valueFrom:
            secretKeyRef:
              name: api-key
              key: key
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 100m
            memory: 128Mi
        lifecycle:
          preStop:
            sleep:
              seconds: 6
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: File
        imagePullPolicy: IfNotPresent
        securityContext:
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
      - name: gate
        image: localhost/shardwright/operator:0.3.0
        command:
        - python3
        - -m
        - shardwright.controller.gate
        - '8001'
        - shardwright.dev/deployment=routed,shardwright.dev/leader=true
        ports:
        - name: http
          containerPort: 8000
          protocol: TCP
        env:
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              name: api-key
              key: key
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 100m
            memory: 128Mi
        livenessProbe:
          tcpSocket:
            port: 8000
          timeoutSeconds: 10
          periodSeconds: 2
          successThreshold: 1
          failureThreshold: 30
        readinessProbe:
          httpGet:
            path: /readiness
            port: 8000
            scheme: HTTP
          timeoutSeconds: 10
          periodSeconds: 2
          successThreshold: 1
          failureThreshold: 3
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        terminationMessagePath: /dev/termination-log
        terminationMessagePolicy: File
        imagePullPolicy: IfNotPresent
        securityContext:
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
      restartPolicy: Always
      terminationGracePeriodSeconds: 66
      dnsPolicy: ClusterFirst
      serviceAccountName: routed-router
      serviceAccount: routed-router
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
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
      enableServiceLinks: false
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  revisionHistoryLimit: 1
  progressDeadlineSeconds: 600
status:
  observedGeneration: 1
  replicas: 1
  updatedReplicas: 1
  readyReplicas: 1
  availableReplicas: 1
  conditions:
  - type: Available
    status: 'True'
    lastUpdateTime: '2027-01-08T01:27:29Z'
    lastTransitionTime: '2027-01-08T01:27:29Z'
    reason: MinimumReplicasAvailable
    message: Deployment has minimum availability.
  - type: Progressing
    status: 'True'
    lastUpdateTime: '2027-01-08T01:27:29Z'
    lastTransitionTime: '2027-01-08T01:27:29Z'
    reason: NewReplicaSetAvailable
    message: ReplicaSet "routed-router-66dd9bf879" has successfully progressed.
