{{/* Environment variables of the containers. Each template takes the root context. */}}

{{/* The secretKeyRef of the API key. */}}
{{- define "bayesctr.apiKeyRef" -}}
{{- with .Values.apiKey }}
{{- if .existingSecret -}}
{name: {{ quote .existingSecret }}, key: {{ quote .existingSecretKey }}}
{{- else -}}
{name: {{ include "bayesctr.fullname" $ }}-api-key, key: api-key}
{{- end }}
{{- end }}
{{- end }}

{{/* The secretKeyRef of the Redis password. It is empty for an external Redis without a password. */}}
{{- define "bayesctr.redisPasswordRef" -}}
{{- with .Values.redis }}
{{- if .existingSecret -}}
{name: {{ quote .existingSecret }}, key: {{ quote .existingSecretKey }}}
{{- else if not .external.url -}}
{name: {{ include "bayesctr.fullname" $ }}-redis-password, key: redis-password}
{{- end }}
{{- end }}
{{- end }}

{{/* The URL of the external or bundled Redis, with the path of the CA certificate if one is set. */}}
{{- define "bayesctr.redisUrl" -}}
{{- with .Values.redis.external }}
{{- .url | default (printf "redis://%s-redis:6379" (include "bayesctr.fullname" $)) }}
{{- if .caSecret }}{{ contains "?" .url | ternary "&" "?" }}ssl_ca_certs=/etc/redis-ca/ca.crt{{ end }}
{{- end }}
{{- end }}

{{/* The `env` entries that the service, the learner and retraining share. */}}
{{- define "bayesctr.env" -}}
{{- $learner := .Values.learner }}
{{- /* Each key of $settings is the name of an environment variable without the prefix BAYESCTR_. */}}
{{- $settings := dict
  "REDIS_URL" (include "bayesctr.redisUrl" .)
  "NAMESPACE" .Values.modelNamespace
  "LOG_FORMAT" .Values.logFormat
  "JOIN_WINDOW_SECONDS" $learner.joinWindowSeconds
  "RETENTION_SECONDS" $learner.retentionSeconds
  "ARCHIVE" (.Values.archive.uri | default "/var/lib/bayesctr/archive")
}}
{{- $bytesPerMib := 1048576 }}
{{- if $learner.streamMaxMib }}
{{- $_ := set $settings "STREAM_MAX_BYTES" (mul $learner.streamMaxMib $bytesPerMib) }}
{{- else if not .Values.redis.external.url }}
{{- /* By default, the feedback stream may use a third of the bundled Redis's maxmemory. */}}
{{- $_ := set $settings "STREAM_MAX_BYTES" (mul (div (include "bayesctr.redisMaxMib" .) 3) $bytesPerMib) }}
{{- end }}
{{- with $learner.keepFields }}
{{- $_ := set $settings "KEEP_FIELDS" (join "," .) }}
{{- end }}
{{- with .Values.archive.retentionDays }}
{{- $_ := set $settings "ARCHIVE_RETENTION_DAYS" . }}
{{- end }}
{{- /* A variable in extraEnv replaces the setting with the same name. */}}
{{- range .Values.extraEnv }}
{{- if hasPrefix "BAYESCTR_" .name }}
{{- $_ := unset $settings (trimPrefix "BAYESCTR_" .name) }}
{{- end }}
{{- end }}
{{- range $name, $value := $settings }}
- {name: BAYESCTR_{{ $name }}, value: {{ include "bayesctr.formatValue" $value | quote }}}
{{- end }}
{{- with include "bayesctr.redisPasswordRef" . }}
- name: BAYESCTR_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {{ . }}
{{- end }}
{{- with .Values.redis.external.sentinelPasswordKey }}
- name: BAYESCTR_REDIS_SENTINEL_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote $.Values.redis.existingSecret }}, key: {{ quote . }}}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A container's `envFrom`, with the credentials of the archive's object store if archive.existingSecret is set. */}}
{{- define "bayesctr.archiveCredentials" -}}
envFrom:
  {{- with .Values.archive.existingSecret }}
  - secretRef: {name: {{ quote . }}}
  {{- else }} []
  {{- end }}
{{- end }}
