{{- define "allocguard.monitoringMetadata" -}}
metadata:
  name: {{ include "allocguard.name" .root }}{{ .suffix }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "allocguard.labels" .root | nindent 4 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- with .Values.metrics }}
{{- if .podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "allocguard.monitoringMetadata" (dict "root" $ "suffix" "" "labels" .podMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "allocguard.labels" $ | nindent 6 }}
    matchExpressions: [{key: allocguard/pool, operator: Exists}]
  podMetricsEndpoints:
    {{- /* The pods declare no port. */}}
    - path: /metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ .port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ .port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if .alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "allocguard.monitoringMetadata" (dict "root" $ "suffix" "" "labels" .alerts.labels) }}
spec: {{- $.Files.Get "files/prometheus-alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "allocguard.monitoringMetadata" (dict "root" $ "suffix" ".dashboard" "labels" .dashboard.labels) }}
data:
  allocguard.json: | {{- $.Files.Get "files/grafana-dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
