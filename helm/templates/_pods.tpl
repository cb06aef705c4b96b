{{/* Shared parts of the pod specs. Unless noted, each template takes (list $ COMPONENT), where
COMPONENT is a role in the release, such as "service" or "learner". */}}

{{/* A pod's labels and annotations. The chart's version labels are omitted, so that a chart upgrade alone does not restart Redis. */}}
{{- define "bayesctr.podMetadata" -}}
{{- $ := first . -}}
labels:
  {{- merge (include "bayesctr.componentLabels" . | fromYaml) $.Values.podLabels | toYaml | nindent 2 }}
{{- with $.Values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
The fields that all pod specs share. Takes (list $ ACCOUNT_SUFFIX VALUES). ACCOUNT_SUFFIX selects the
service account: "" for the basic one, "-archive" for pods that use the archive, or "-spark" for the
Spark driver. VALUES is the section of values.yaml with the pod's nodeSelector and tolerations.
*/}}
{{- define "bayesctr.podSpec" -}}
{{- $ := first . }}
{{- $accountSuffix := index . 1 -}}
serviceAccountName: {{ include "bayesctr.fullname" $ }}{{ $accountSuffix }}
automountServiceAccountToken: {{ eq $accountSuffix "-spark" }}
{{- /* With service links, a Service named bayesctr would set BAYESCTR_* variables. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  fsGroupChangePolicy: OnRootMismatch
  {{- range $name, $value := $.Values.podSecurityContext }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $.Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with (last .).nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (last .).tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The fields that all containers share. Takes (list $ IMAGE). */}}
{{- define "bayesctr.container" -}}
image: {{ last . | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The shared container fields, with the serving image. Takes the root context. */}}
{{- define "bayesctr.servingContainer" -}}
{{ include "bayesctr.container" (list . (include "bayesctr.image" (list . .Values.image.repository))) }}
{{- end }}

{{/* The shared container fields, with the trainer image. Takes the root context. */}}
{{- define "bayesctr.trainerContainer" -}}
{{ include "bayesctr.container" (list . (include "bayesctr.image" (list . .Values.image.trainerRepository))) }}
{{- end }}

{{/*
Schedules all pods that mount a ReadWriteOnce archive on the same node. Takes the root context.
The first pod matches its own affinity term, so it can be scheduled on any node.
*/}}
{{- define "bayesctr.archiveAffinity" -}}
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "bayesctr.selectorLabels" . | nindent 12 }}
          matchExpressions:
            - {key: app.kubernetes.io/component, operator: In, values: [learner, retrain]}
{{- end }}

{{/* Spreads a component's pods over the values of each node label in service.spreadOver. */}}
{{- define "bayesctr.topologySpread" -}}
topologySpreadConstraints:
  {{- range $label := (first .).Values.service.spreadOver }}
  - topologyKey: {{ quote $label }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels:
        {{- include "bayesctr.componentLabels" $ | nindent 8 }}
  {{- else }} []
  {{- end }}
{{- end }}

{{/* A pod's volumes. The service does not use the archive, and Spark's executors do not use Redis. */}}
{{- define "bayesctr.volumes" -}}
{{- $ := first . }}
{{- $component := last . -}}
- name: tmp
  emptyDir: {}
{{- if and $.Values.redis.external.caSecret (ne $component "executor") }}
- name: redis-ca
  secret:
    secretName: {{ quote $.Values.redis.external.caSecret }}
    items: [{key: ca.crt, path: ca.crt}]
{{- end }}
{{- if ne $component "service" }}
{{- if not $.Values.archive.uri }}
- name: archive
  persistentVolumeClaim:
    claimName: {{ $.Values.archive.volume.existingClaim | default (printf "%s-archive" (include "bayesctr.fullname" $)) | quote }}
{{- end }}
{{- with $.Values.archive.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The mounts of the volumes in bayesctr.volumes. Only the learner may write to the archive. */}}
{{- define "bayesctr.volumeMounts" -}}
{{- $ := first . }}
{{- $component := last . -}}
- {name: tmp, mountPath: /tmp}
{{- if and $.Values.redis.external.caSecret (ne $component "executor") }}
- {name: redis-ca, mountPath: /etc/redis-ca, readOnly: true}
{{- end }}
{{- if ne $component "service" }}
{{- if not $.Values.archive.uri }}
- {name: archive, mountPath: /var/lib/bayesctr, readOnly: {{ ne $component "learner" }}}
{{- end }}
{{- with $.Values.archive.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}
