{{- if .Values.namespace.create }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace | quote }}
  labels:
    {{- range list "enforce" "audit" "warn" }}
    pod-security.kubernetes.io/{{ . }}: privileged
    {{- end }}
    {{- with (include "allocguard.preset" . | fromYaml).namespaceLabels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
