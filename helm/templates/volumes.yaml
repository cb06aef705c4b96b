{{- /* The volume claims of the archive and of the bundled Redis. Uninstalling the release preserves them. */}}
{{- $volumes := dict }}
{{- if not .Values.archive.uri }}
{{- $_ := set $volumes "archive" .Values.archive.volume }}
{{- end }}
{{- if not .Values.redis.external.url }}
{{- $_ := set $volumes "redis" .Values.redis.bundled.volume }}
{{- end }}
{{- range $component, $volume := $volumes }}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "bayesctr.metadata" (list $ $component) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $volume.accessMode | default "ReadWriteOnce" }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
