{{- /* What `kubectl allocguard` reads, and the roles of its users. */}}
{{- if .Values.reportToCluster }}
{{- $name := include "allocguard.name" . }}
{{- $kind := "guardednodes.allocguard.internal" }}
{{- /* It is a template so that an upgrade installs it. Of two releases in one cluster, the first has it. */}}
{{- $existing := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $kind }}
{{- if eq (dig "metadata" "labels" "app.kubernetes.io/instance" .Release.Name $existing) .Release.Name }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $kind }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
spec:
  group: allocguard.internal
  names: {kind: GuardedNode, plural: guardednodes, singular: guardednode}
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Critical, type: integer, jsonPath: .status.open.critical}
        - {name: Warning, type: integer, jsonPath: .status.open.warning}
        - {name: Heartbeat, type: date, jsonPath: .status.heartbeat}
      schema:
        openAPIV3Schema:
          description: What allocguard's agent last said of its node. Read it with `kubectl allocguard status`.
          type: object
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true, x-kubernetes-map-type: atomic}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-viewer
  labels: {{- include "allocguard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [allocguard.internal], resources: [guardednodes], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-operator
  labels: {{- include "allocguard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [allocguard.internal], resources: [guardednodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
{{- $access := .Values.access | default dict }}
{{- range list (list "ClusterRole" "viewer" $access.viewers) (list "ClusterRole" "operator" $access.operators) (list "Role" "operator" $access.operators) }}
{{- if last . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}Binding
metadata:
  name: {{ $name }}-{{ index . 1 }}
  {{- if eq (first .) "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "allocguard.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ first . }}, name: {{ $name }}-{{ index . 1 }}}
subjects: {{ last . | toJson }}
{{- end }}
{{- end }}
{{- end }}
