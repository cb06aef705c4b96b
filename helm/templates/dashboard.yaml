{{- /* The Grafana dashboard of files/dashboard.json, as a ConfigMap that Grafana's sidecar loads. */}}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $name := include "bayesctr.fullname" $ }}
{{- $title := printf "%s/%s" $.Release.Namespace $name }}
{{- /* Each release has its own dashboard, so replace the dashboard variables for the namespace and the job with constants. */}}
{{- $dashboard := $.Files.Get "files/dashboard.json" | replace "$namespace" $.Release.Namespace | replace "$job" $name | fromJson }}
{{- $_ := set $dashboard "title" (printf "bayesctr: %s" $title) }}
{{- $_ := set $dashboard "uid" (printf "bayesctr-%s" (sha256sum $title | trunc 16)) }}
{{- /* Keep only the first dashboard variable, which is the data source. */}}
{{- $_ := set $dashboard.templating "list" (slice $dashboard.templating.list 0 1) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- merge (dict) .labels (include "bayesctr.labels" $ | fromYaml) | toYaml | nindent 4 }}
data:
  {{ $dashboard.uid }}.json: {{ toJson $dashboard | quote }}
{{- end }}
{{- end }}
