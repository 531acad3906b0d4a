{{- /* Replaces each pod by one that purges its node, and waits for all of them. */}}
{{- define "allocguard.hookMetadata" -}}
metadata:
  name: {{ include "allocguard.name" .root }}-uninstall
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" .root | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: {{ .weight | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- $name := printf "%s-uninstall" (include "allocguard.name" .) }}
{{- $daemonSets := list }}
{{- range (include "allocguard.pools" . | fromYaml).pools }}{{ $daemonSets = append $daemonSets .name }}{{ end -}}
apiVersion: v1
kind: ServiceAccount
{{ include "allocguard.hookMetadata" (dict "root" . "weight" 0) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "allocguard.hookMetadata" (dict "root" . "weight" 0) }}
rules: [{apiGroups: [apps], resources: [daemonsets], resourceNames: {{ toJson $daemonSets }}, verbs: [get, patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "allocguard.hookMetadata" (dict "root" . "weight" 1) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: batch/v1
kind: Job
{{ include "allocguard.hookMetadata" (dict "root" . "weight" 2) }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "allocguard.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "allocguard.placement" (dict "root" .) | nindent 6 }}
      containers:
        - name: retire
          {{- include "allocguard.image" (dict "root" .) | nindent 10 }}
          args: {{ concat (list "retire" "--namespace" .Release.Namespace "--timeout" .Values.uninstall.timeout) $daemonSets | toJson }}
          {{- with include "allocguard.env" . | trim }}
          env: {{- . | nindent 12 }}
          {{- end }}
          {{- include "allocguard.harmless" . | nindent 10 }}
