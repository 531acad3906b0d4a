{{- $hasTaints := false }}
{{- if .Capabilities.APIVersions.Has "allocguard.internal/v1" }}
  {{- range (lookup "allocguard.internal/v1" "GuardedNode" "" "").items }}
    {{- $hasTaints = or $hasTaints (hasKey (.metadata.labels | default dict) "allocguard/broken") }}
  {{- end }}
{{- end }}
{{- if and $hasTaints (not .Values.reportToCluster) }}
  {{- fail "some nodes are still tainted: turn off taint.enabled first, and reportToCluster once the taints have gone" }}
{{- end }}
{{- $name := include "allocguard.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods{{ if or .Values.disarmLabel .Values.reportToCluster }}, nodes{{ end }}], verbs: [list, watch]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- if .Values.reportToCluster }}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [allocguard.internal], resources: [guardednodes], verbs: [create, patch{{ if (.Values.taint).enabled }}, list{{ end }}]}
  {{- /* A node that is still tainted when the option is turned off needs the right once more. */}}
  {{- if or (.Values.taint).enabled $hasTaints }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
