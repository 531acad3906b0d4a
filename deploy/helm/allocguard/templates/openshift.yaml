{{- if (include "allocguard.preset" . | fromYaml).securityContextConstraints }}
{{- $name := include "allocguard.name" . }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ $name }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
allowPrivilegedContainer: {{ .Values.privileged }}
allowPrivilegeEscalation: true
allowedCapabilities: {{ toJson .Values.capabilities }}
allowHostPID: true
allowHostNetwork: true
allowHostPorts: false
allowHostIPC: false
allowHostDirVolumePlugin: false
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: [configMap, downwardAPI, projected, secret]
users:
  - system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}
  - system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}-uninstall
  - system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}.test
{{- end }}
