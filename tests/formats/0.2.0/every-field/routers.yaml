apiVersion: apps/v1
kind: Deployment
metadata:
  name: stuck-router
  namespace: models
  uid: 349e8b26-6443-41a5-b3e1-10eef8670c0d
  resourceVersion: '371'
  generation: 1
  creationTimestamp: '2027-01-02T13:48:01Z'
  labels:
    app.kubernetes.io/managed-by: shardwright
    shardwright.dev/deployment: stuck
  annotations:
    deployment.kubernetes.io/revision: '1'
    shardwright.dev/digest: 0e6e675b
  ownerReferences:
  - apiVersion: shardwright.dev/v1alpha1
    kind: ModelDeployment
    name: stuck
    uid: d5cc5212-9e48-44a1-bed0-626635d37ef2
    controller: true
spec:
  replicas: 1
  selector:
    matchLabels:
      shardwright.dev/cohort: all
      shardwright.dev/component: router
      shardwright.dev/deployment: stuck
  template:
    metadata:
      labels:
        shardwright.dev/cohort: all
        shardwright.dev/component: router
        shardwright.dev/deployment: stuck
      annotations:
        shardwright.dev/forgets: none
    spec:
      containers:
      - name: router
        image: vllm/vllm-router:v0.1.17
        command:
        - vllm-router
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
        - models
        - --selector
        - shardwright.dev/deployment=stuck
        - shardwright.dev/leader=true
        - shardwright.dev/role=both
        ports:
        - name: metrics
          containerPort: 29000
          protocol: TCP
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
        image: localhost/shardwright/operator:0.2.0
        command:
        - python3
        - -m
        - shardwright.controller.gate
        - '8001'
        ports:
        - name: http
          containerPort: 8000
          protocol: TCP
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
      serviceAccountName: stuck-router
      serviceAccount: stuck-router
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
    lastUpdateTime: '2027-01-02T13:48:01Z'
    lastTransitionTime: '2027-01-02T13:48:01Z'
    reason: MinimumReplicasAvailable
    message: Deployment has minimum availability.
  - type: Progressing
    status: 'True'
    lastUpdateTime: '2027-01-02T13:48:01Z'
    lastTransitionTime: '2027-01-02T13:48:01Z'
    reason: NewReplicaSetAvailable
    message: ReplicaSet "stuck-router-c65c79994" has successfully progressed.
