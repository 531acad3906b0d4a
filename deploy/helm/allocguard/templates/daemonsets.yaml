{{- $metrics := .Values.metrics }}
{{- $address := include "allocguard.address" . }}
{{- $probed := get (dict "0.0.0.0" "127.0.0.1" "::" "::1") $address | default $address }}
{{- range (include "allocguard.pools" . | fromYaml).pools }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" $ | nindent 4 }}
data:
  config.yaml: | {{- toYaml .config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "allocguard.labels" $ | nindent 6 }}
      allocguard/pool: {{ .pool | quote }}
  minReadySeconds: {{ ternary $.Values.minReadySeconds 120 (hasKey $.Values "minReadySeconds") }}
  updateStrategy:
    type: RollingUpdate
    {{- /* A second pod can displace a workload on a full node, so only enforce asks for one. */}}
    {{- if eq .config.mode "enforce" }}
    rollingUpdate: {maxSurge: {{ $.Values.upgradeAtOnce }}, maxUnavailable: 0}
    {{- else }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ $.Values.upgradeAtOnce }}}
    {{- end }}
  template:
    metadata:
      labels: {{- include "allocguard.labels" $ | nindent 8 }}
        allocguard/pool: {{ .pool | quote }}
        {{- with $.Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        allocguard/config-checksum: {{ toJson .config | sha256sum | quote }}
        {{- if include "allocguard.needsAppArmorAnnotation" $ }}
        container.apparmor.security.beta.kubernetes.io/allocguard: unconfined
        {{- end }}
        {{- with $.Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      {{- include "allocguard.agentPod" (dict "root" $ "pool" .) | nindent 6 }}
      containers:
        - name: allocguard
          args: [run]
          {{- include "allocguard.agentContainer" (dict "root" $ "pool" .) | nindent 10 }}
          {{- /* In an upgrade two pods share the port, so no containerPort is declared, and this probe says whose it is. */}}
          startupProbe:
            exec: {command: [allocguard, holds-node]}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 60
          {{- /* Patient, since the old pod of an upgrade is deleted as soon as it is not ready. */}}
          readinessProbe:
            httpGet: {host: {{ $probed | quote }}, port: {{ $metrics.port }}, path: /readyz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {host: {{ $probed | quote }}, port: {{ $metrics.port }}, path: /healthz}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
{{- end }}
