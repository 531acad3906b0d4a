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

{{/* A pool's own values, with the chart's for whatever it does not set. With no `pool`, they are the chart's. */}}
{{- define "allocguard.own" -}}
{{- $values := .root.Values }}
{{- $pool := .pool | default dict }}
{{- $tolerations := ternary $pool.tolerations $values.tolerations (hasKey $pool "tolerations") | default list }}
{{- /* Even with the option off, since only an agent on the node removes the taint. */}}
{{- $tolerations = append $tolerations (dict "key" "allocguard/broken" "operator" "Exists") }}
{{- $image := mergeOverwrite (deepCopy $values.image) ($pool.image | default dict) }}
{{- $resources := mergeOverwrite (deepCopy ($values.resources | default dict)) ($pool.resources | default dict) }}
{{- range $amounts := $resources }}{{ if kindIs "map" $amounts }}
  {{- range $name, $amount := $amounts }}{{ if kindIs "invalid" $amount }}{{ $_ := unset $amounts $name }}{{ end }}{{ end }}
{{- end }}{{ end }}
{{- dict "image" $image "resources" $resources "tolerations" $tolerations | toJson }}
{{- end }}

{{- define "allocguard.image" -}}
{{- $image := (include "allocguard.own" . | fromJson).image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* What all pods have in common. The host's network is there before any CNI plugin is. */}}
{{- define "allocguard.placement" -}}
{{- $own := include "allocguard.own" . | fromJson -}}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
enableServiceLinks: false
tolerations: {{- toYaml $own.tolerations | nindent 2 }}
nodeSelector: {{- toYaml .root.Values.nodeSelector | nindent 2 }}
{{- with $own.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The rest of a container that only talks to the API server, or does nothing. */}}
{{- define "allocguard.harmless" -}}
securityContext:
  runAsUser: 65534
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
resources:
  requests: {cpu: 10m, memory: 16Mi}
  limits: {memory: 64Mi}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "allocguard.env" -}}
{{- range $name, $value := .Values.env }}
- {name: {{ $name | quote }}, value: {{ $value | quote }}}
{{- end }}
{{- end }}

{{/* Each pool, and then the other nodes: its DaemonSet's name, its configuration, and the terms that select its nodes. */}}
{{- define "allocguard.pools" -}}
{{- $common := dict "mode" .Values.mode "report_to_cluster" .Values.reportToCluster "disarm_label" .Values.disarmLabel }}
{{- with .Values.taint }}{{ if .enabled }}
  {{- if not $.Values.reportToCluster }}{{ fail "taint.enabled needs reportToCluster" }}{{ end }}
  {{- $common = merge $common (dict "taint_after" (.after | default "5m") "taint_share" (.share | default 10)) }}
{{- end }}{{ end }}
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
    own: {{ pick . "image" "resources" "tolerations" | toJson }}
  {{- if .label }}
    terms: {{ append $earlier (dict "key" .label "operator" "In" "values" .values) | toJson }}
    {{- $earlier = append $earlier (dict "key" .label "operator" "NotIn" "values" .values) }}
  {{- else }}
    terms: {{ toJson $earlier }}
  {{- end }}
{{- end }}
{{- end }}
