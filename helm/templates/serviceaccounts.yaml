apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "bayesctr.metadata" (list . "service") | nindent 2 }}
automountServiceAccountToken: false
{{- /* The pods that use the archive, and the Spark driver, have their own service accounts. */}}
{{- range include "bayesctr.usesSpark" . | empty | ternary (list "archive") (list "archive" "spark") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "bayesctr.metadata" (list $ .) | nindent 2 }}
  {{- with $.Values.archive.serviceAccountAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
