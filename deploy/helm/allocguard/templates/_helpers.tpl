{{- define "allocguard.name" -}}
{{ ternary .Release.Name (print .Release.Name "-allocguard") (contains "allocguard" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "allocguard.labels" -}}
app.kubernetes.io/name: allocguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "allocguard.preset" -}}
{{ .Files.Get (printf "presets/%s.yaml" .Values.preset) }}
{{- end }}

{{- define "allocguard.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the agent's pods and the hook's have in common. The host's network is there before any CNI plugin is. */}}
{{- define "allocguard.placement" -}}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
enableServiceLinks: false
tolerations: {{- toYaml .Values.tolerations | nindent 2 }}
nodeSelector: {{- toYaml .Values.nodeSelector | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "allocguard.env" -}}
{{- range $name, $value := .Values.env }}
- {name: {{ $name | quote }}, value: {{ $value | quote }}}
{{- end }}
{{- end }}

{{/* Each pool, and then the other nodes: its DaemonSet's name, its configuration, and the terms that select its nodes. */}}
{{- define "allocguard.pools" -}}
{{- $common := dict "mode" .Values.mode "report_to_cluster" .Values.reportToCluster "disarm_label" .Values.disarmLabel }}
{{- $preset := (include "allocguard.preset" . | fromYaml).config }}
{{- $earlier := list }}
{{- $names := list }}
pools:
{{- range append .Values.pools (dict "name" "default") }}
  {{- if has .name $names }}{{ fail (printf "two pools are named %s, and the nodes in no pool count as default" .name) }}{{ end }}
  {{- $names = append $names .name }}
  {{- $config := dict }}
  {{- range list $preset $.Values.config $common .config (pick . "mode") }}
    {{- range $key, $value := . }}{{ $_ := set $config $key $value }}{{ end }}
  {{- end }}
  - pool: {{ .name | quote }}
    name: {{ include "allocguard.name" $ }}{{ if .label }}-{{ .name }}{{ end }}
    config: {{ toJson $config }}
  {{- if .label }}
    terms: {{ append $earlier (dict "key" .label "operator" "In" "values" .values) | toJson }}
    {{- $earlier = append $earlier (dict "key" .label "operator" "NotIn" "values" .values) }}
  {{- else }}
    terms: {{ toJson $earlier }}
  {{- end }}
{{- end }}
{{- end }}
