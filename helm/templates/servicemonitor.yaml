{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "bayesctr.fullname" $ }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- merge (dict) .labels (include "bayesctr.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  # Prometheus sets the `job` label to the Service's name, which the alerts and the dashboard select.
  selector:
    matchLabels:
      {{- include "bayesctr.selectorLabels" $ | nindent 6 }}
      app.kubernetes.io/component: service
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .intervalSeconds }}s
{{- end }}
{{- end }}
