{{- /* Fails the rendering for invalid values that values.schema.json does not reject. It creates no resource. */}}
{{- $external := .Values.redis.external }}

{{- if and (include "bayesctr.usesSpark" .) (include "bayesctr.archiveIsOnOneNode" .) }}
{{- fail "Spark's executors cannot share a ReadWriteOnce archive across nodes. Set archive.uri, or archive.volume.accessMode=ReadWriteMany." }}
{{- end }}

{{- /* The feedback stream may use at most half of the bundled Redis's maxmemory. */}}
{{- $maxStreamMib := div (include "bayesctr.redisMaxMib" .) 2 }}
{{- if and (not $external.url) (gt (int64 .Values.learner.streamMaxMib) $maxStreamMib) }}
{{- fail (printf "learner.streamMaxMib leaves Redis too little memory for models and event ids. Lower it to %d, or raise redis.bundled.memoryMib." $maxStreamMib) }}
{{- end }}

{{- if regexMatch "://[^/]*:[^/]*@|[?&]password=" $external.url }}
{{- fail "redis.external.url contains a password, which anyone who can read pods would see. Put it in the Secret that redis.existingSecret names." }}
{{- end }}

{{- if regexMatch "://[^/]*:[^/]*@" .Values.archive.uri }}
{{- fail "archive.uri contains credentials, which anyone who can read pods would see. Put them in the Secret that archive.existingSecret names." }}
{{- end }}

{{- if and $external.caSecret (not (hasPrefix "rediss" $external.url)) }}
{{- fail "redis.external.caSecret is set, but TLS is disabled. Start redis.external.url with rediss:// or rediss+sentinel://." }}
{{- end }}

{{- if and $external.sentinelPasswordKey (not .Values.redis.existingSecret) }}
{{- fail "redis.external.sentinelPasswordKey is set, but there is no Secret to read it from. Set redis.existingSecret." }}
{{- end }}

{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "The Ingress has no host. Set ingress.host." }}
{{- end }}

{{- with .Values.service.autoscaling }}
{{- if and .enabled (gt (int64 .minReplicas) (int64 .maxReplicas)) }}
{{- fail "service.autoscaling.minReplicas exceeds maxReplicas. Raise service.autoscaling.maxReplicas." }}
{{- end }}
{{- if and .enabled (not (dig "requests" "cpu" "" $.Values.service.resources)) }}
{{- fail "Autoscaling requires a CPU request. Set service.resources.requests.cpu." }}
{{- end }}
{{- end }}
