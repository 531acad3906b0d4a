{{- /* `helm test`: a DaemonSet for each pool runs `doctor` once on each node, and one pod gathers the results. */}}
{{- define "allocguard.testMetadata" -}}
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" .root | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: {{ .weight | quote }}
    helm.sh/hook-output-log-policy: hook-failed,hook-succeeded
    {{- /* The pod stays, since a Helm before 3.18 does not print its log. */}}
    helm.sh/hook-delete-policy: before-hook-creation{{ if not .stays }},hook-succeeded{{ end }}
{{- end }}
{{- $name := printf "%s.test" (include "allocguard.name" .) }}
{{- $daemonSets := list }}
{{- range (include "allocguard.pools" . | fromYaml).pools }}
{{- $own := printf "%s.t" .name }}
{{- $daemonSets = append $daemonSets $own }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "allocguard.testMetadata" (dict "root" $ "name" $own "weight" 1) }}
spec:
  selector:
    matchLabels: {allocguard/test: {{ $own }}}
  template:
    metadata:
      labels: {allocguard/test: {{ $own }}}
      {{- if include "allocguard.needsAppArmorAnnotation" $ }}
      annotations: {container.apparmor.security.beta.kubernetes.io/doctor: unconfined}
      {{- end }}
    spec:
      {{- include "allocguard.agentPod" (dict "root" $ "pool" .) | nindent 6 }}
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: doctor
          args: [try-node]
          {{- include "allocguard.agentContainer" (dict "root" $ "pool" .) | nindent 10 }}
      containers:
        - name: rest
          args: [rest]
          {{- include "allocguard.image" (dict "root" $ "pool" .own) | nindent 10 }}
          {{- include "allocguard.harmless" . | nindent 10 }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "allocguard.testMetadata" (dict "root" . "name" $name "weight" 0) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "allocguard.testMetadata" (dict "root" . "name" $name "weight" 0) }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: {{ toJson $daemonSets }}, verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "allocguard.testMetadata" (dict "root" . "name" $name "weight" 1) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: v1
kind: Pod
{{ include "allocguard.testMetadata" (dict "root" . "name" $name "weight" 2 "stays" true) }}
spec:
  serviceAccountName: {{ $name }}
  restartPolicy: Never
  {{- include "allocguard.placement" (dict "root" .) | nindent 2 }}
  containers:
    - name: gather
      {{- include "allocguard.image" (dict "root" .) | nindent 6 }}
      args: {{ concat (list "gather-trials" "--namespace" .Release.Namespace "--timeout" ((.Values.test).timeout | default "4m")) $daemonSets | toJson }}
      {{- with include "allocguard.env" . | trim }}
      env: {{- . | nindent 8 }}
      {{- end }}
      {{- include "allocguard.harmless" . | nindent 6 }}
