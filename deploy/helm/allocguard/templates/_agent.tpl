{{/* What the agent's pod has in common with that of `helm test`. Each takes the `root`, and one of "allocguard.pools". */}}
{{- define "allocguard.agentPod" -}}
{{- $root := .root -}}
serviceAccountName: {{ include "allocguard.name" $root }}
hostPID: true
{{ include "allocguard.placement" (dict "root" $root "pool" .pool.own) }}
{{- with .pool.terms }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: {{- toYaml . | nindent 12 }}
{{- end }}
volumes:
  - name: config
    projected:
      sources:
        - configMap: {name: {{ .pool.name }}}
        {{- range $root.Values.secrets }}
        - secret: {name: {{ . | quote }}}
        {{- end }}
{{- end }}

{{- define "allocguard.address" -}}
{{ .Values.metrics.address | default (ternary "0.0.0.0" "127.0.0.1" .Values.metrics.podMonitor.enabled) }}
{{- end }}

{{- define "allocguard.needsAppArmorAnnotation" -}}
{{ if and (not .Values.privileged) (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{- define "allocguard.agentContainer" -}}
{{- $root := .root }}
{{- $own := dict "root" $root "pool" .pool.own }}
{{- $preset := include "allocguard.preset" $root | fromYaml }}
{{- $address := include "allocguard.address" $root -}}
{{ include "allocguard.image" $own }}
env:
  - {name: ALLOCGUARD_ENTER_HOST, value: "true"}
  - {name: ALLOCGUARD_CONFIG, value: /etc/allocguard/config.yaml}
  - {name: ALLOCGUARD_LISTEN, value: "{{ ternary (printf "[%s]" $address) $address (contains ":" $address) }}:{{ $root.Values.metrics.port }}"}
  - {name: ALLOCGUARD_HOST_COPY, value: {{ ternary $root.Values.hostCopy $preset.hostCopy (kindIs "string" $root.Values.hostCopy) | quote }}}
  - {name: ALLOCGUARD_KEEP_JOURNAL, value: {{ $root.Values.uninstall.keepJournal | quote }}}
  - {name: ALLOCGUARD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: ALLOCGUARD_POOL, value: {{ .pool.pool | quote }}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: ALLOCGUARD_POD, value: "{{ $root.Release.Namespace }}/$(POD_NAME)"}
  {{- with include "allocguard.env" $root | trim }}{{ . | nindent 2 }}{{ end }}
securityContext:
  runAsUser: 0
  readOnlyRootFilesystem: true
  {{- if $root.Values.privileged }}
  privileged: true
  {{- else }}
  capabilities: {drop: [ALL], add: {{ toJson $root.Values.capabilities }}}
  seccompProfile: {type: Unconfined}
  {{- if not (include "allocguard.needsAppArmorAnnotation" $root) }}
  appArmorProfile: {type: Unconfined}
  {{- end }}
  {{- end }}
  {{- with $root.Values.seLinuxOptions | default $preset.seLinuxOptions }}
  seLinuxOptions: {{ toJson . }}
  {{- end }}
resources: {{- toYaml (include "allocguard.own" $own | fromJson).resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts: [{name: config, mountPath: /etc/allocguard, readOnly: true}]
{{- end }}
