apiVersion: v1
kind: Service
metadata:
  {{- include "bayesctr.metadata" (list . "service") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "bayesctr.componentLabels" (list . "service") | nindent 4 }}
  ports:
    - {name: http, port: {{ int64 .Values.service.port }}, targetPort: http}
