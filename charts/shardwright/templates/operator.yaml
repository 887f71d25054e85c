{{- $settings := include "shardwright.settings" . -}}
apiVersion: v1
kind: ConfigMap
{{ include "shardwright.metadata" (list . "operator") }}
data:
  settings.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "shardwright.metadata" (list . "operator") }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "shardwright.selector" "operator" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardwright.selector" "operator" | nindent 8 }}
        {{- include "shardwright.extraEntries" (list .Values.operator.podLabels 8) }}
      annotations:
        shardwright.dev/settings: {{ sha256sum $settings | trunc 16 | quote }}
        {{- include "shardwright.extraEntries" (list .Values.operator.podAnnotations 8) }}
    spec:
      {{- include "shardwright.pod" (list . "operator") | nindent 6 }}
      {{- with .Values.operator.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "shardwright.selector" "operator" | nindent 14 }}
      containers:
        - name: operator
          {{- include "shardwright.container" . | nindent 10 }}
          args: [operator, --config, /config/settings.yaml]
          env:
            - {name: HOME, value: /tmp}
            {{- include "shardwright.extraEntries" (list .Values.operator.env 12) }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- include "shardwright.extraEntries" (list .Values.operator.volumeMounts 12) }}
      volumes:
        - {name: config, configMap: {name: shardwright-operator}}
        - {name: tmp, emptyDir: {}}
        {{- include "shardwright.extraEntries" (list .Values.operator.volumes 8) }}
