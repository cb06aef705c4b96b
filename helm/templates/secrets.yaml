{{- /*
The generated API key and Redis password. A hook creates each Secret if it is needed and does not exist.
Hooks are not part of a Helm release revision, so `helm rollback` does not undo a key rotation, and
uninstalling preserves the Secrets.
*/}}
{{- $shouldGenerateByEntryName := dict
  "api-key" (not .Values.apiKey.existingSecret)
  "redis-password" (not (or .Values.redis.existingSecret .Values.redis.external.url))
}}
{{- range $entryName, $shouldGenerate := $shouldGenerateByEntryName }}
{{- $name := printf "%s-%s" (include "bayesctr.fullname" $) $entryName }}
{{- if and $shouldGenerate (not (lookup "v1" "Secret" $.Release.Namespace $name)) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "bayesctr.metadata" (list $ $entryName) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
type: Opaque
data:
  {{ $entryName }}: {{ randAlphaNum 40 | b64enc | quote }}
{{- end }}
{{- end }}
