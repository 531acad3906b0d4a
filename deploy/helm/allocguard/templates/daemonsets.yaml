{{- $preset := include "allocguard.preset" . | fromYaml }}
{{- $metrics := .Values.metrics }}
{{- $address := $metrics.address | default (ternary "0.0.0.0" "127.0.0.1" $metrics.podMonitor.enabled) }}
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
        {{- if and (not $.Values.privileged) (semverCompare "<1.30.0-0" $.Capabilities.KubeVersion.Version) }}
        container.apparmor.security.beta.kubernetes.io/allocguard: unconfined
        {{- end }}
        {{- with $.Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "allocguard.name" $ }}
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      hostPID: true
      {{- include "allocguard.placement" $ | nindent 6 }}
      {{- with .terms }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: {{- toYaml . | nindent 18 }}
      {{- end }}
      containers:
        - name: allocguard
          {{- include "allocguard.image" $ | nindent 10 }}
          args: [run]
          env:
            - {name: ALLOCGUARD_ENTER_HOST, value: "true"}
            - {name: ALLOCGUARD_CONFIG, value: /etc/allocguard/config.yaml}
            - {name: ALLOCGUARD_LISTEN, value: "{{ ternary (printf "[%s]" $address) $address (contains ":" $address) }}:{{ $metrics.port }}"}
            - {name: ALLOCGUARD_HOST_COPY, value: {{ ternary $.Values.hostCopy $preset.hostCopy (kindIs "string" $.Values.hostCopy) | quote }}}
            - {name: ALLOCGUARD_KEEP_JOURNAL, value: {{ $.Values.uninstall.keepJournal | quote }}}
            - {name: ALLOCGUARD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- with include "allocguard.env" $ | trim }}{{ . | nindent 12 }}{{ end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $.Values.privileged }}
            privileged: true
            {{- else }}
            capabilities: {drop: [ALL], add: {{ toJson $.Values.capabilities }}}
            seccompProfile: {type: Unconfined}
            {{- if semverCompare ">=1.30.0-0" $.Capabilities.KubeVersion.Version }}
            appArmorProfile: {type: Unconfined}
            {{- end }}
            {{- end }}
            {{- with $.Values.seLinuxOptions | default $preset.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
          resources: {{- toYaml $.Values.resources | nindent 12 }}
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
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: [{name: config, mountPath: /etc/allocguard, readOnly: true}]
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: {{ .name }}}
              {{- range $.Values.secrets }}
              - secret: {name: {{ . | quote }}}
              {{- end }}
{{- end }}
