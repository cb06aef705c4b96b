{{- /* The alert rules of files/alerts.yaml, restricted to this release's job and namespace. */}}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $releaseSelector := printf "job=%q, namespace=%q" (include "bayesctr.fullname" $) $.Release.Namespace }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "bayesctr.fullname" $ }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- merge (dict) .labels (include "bayesctr.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace `job="bayesctr"` $releaseSelector | nindent 2 }}
{{- end }}
{{- end }}
