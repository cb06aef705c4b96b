{{/*
The prefix of all resource names: fullnameOverride, or else a name derived from the release name.
The derived name starts with a letter, as a Service name must. It has at most 44 characters, because
the CronJob's name appends "-retrain" and is limited to 52. A longer name is truncated, and ends with
a hash of the release name to keep it unique.
*/}}
{{- define "bayesctr.fullname" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (regexMatch "^[a-z]" $name) }}
{{- $name = printf "bayesctr-%s" $name }}
{{- else if not (contains "bayesctr" $name) }}
{{- $name = printf "%s-bayesctr" $name }}
{{- end }}
{{- if gt (len $name) 44 }}
{{- $name = printf "%s-%s" (trunc 37 $name) (sha256sum .Release.Name | trunc 6) }}
{{- end }}
{{- .Values.fullnameOverride | default $name }}
{{- end }}

{{- define "bayesctr.selectorLabels" -}}
app.kubernetes.io/name: bayesctr
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "bayesctr.labels" -}}
{{ include "bayesctr.selectorLabels" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 }}
{{- end }}

{{/*
The labels of one component's pods. Takes (list $ COMPONENT). A component is a role in the release,
such as "service", "learner" or "redis".
*/}}
{{- define "bayesctr.componentLabels" -}}
{{ include "bayesctr.selectorLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/*
The name, namespace and labels of a resource. Takes (list $ COMPONENT). The name ends with COMPONENT,
unless that is "service".
*/}}
{{- define "bayesctr.metadata" -}}
{{- $ := first . }}
{{- $component := last . -}}
name: {{ include "bayesctr.fullname" $ }}{{ if ne $component "service" }}-{{ $component }}{{ end }}
namespace: {{ quote $.Release.Namespace }}
labels:
  {{- include "bayesctr.labels" $ | nindent 2 }}
  app.kubernetes.io/component: {{ $component }}
{{- end }}

{{/* The image reference, REPOSITORY:TAG. Takes (list $ REPOSITORY). */}}
{{- define "bayesctr.image" -}}
{{- $ := first . }}
{{- last . }}:{{ include "bayesctr.formatValue" ($.Values.image.tag | default $.Chart.AppVersion) }}
{{- end }}

{{/* Formats a scalar. Helm parses numbers as floats, and would print 1000000 as 1e+06. */}}
{{- define "bayesctr.formatValue" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* "true" if retraining runs on Spark, and otherwise empty. */}}
{{- define "bayesctr.usesSpark" -}}
{{ if and .Values.retrain.enabled (eq .Values.retrain.engine "spark") }}true{{ end }}
{{- end }}

{{/* "true" if the archive is a ReadWriteOnce volume, and otherwise empty. */}}
{{- define "bayesctr.archiveIsOnOneNode" -}}
{{ if and (not .Values.archive.uri) (eq .Values.archive.volume.accessMode "ReadWriteOnce") }}true{{ end }}
{{- end }}

{{/* The bundled Redis's maxmemory in MiB: 60% of the pod's memory. Rewriting the append-only file needs the rest. */}}
{{- define "bayesctr.redisMaxMib" -}}
{{ div (mul .Values.redis.bundled.memoryMib 60) 100 }}
{{- end }}
