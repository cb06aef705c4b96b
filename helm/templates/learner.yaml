{{- /* The learner pods, which archive feedback and update the live model. One is active, and the others are standbys. */}}
{{- $componentContext := list . "learner" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "bayesctr.metadata" $componentContext | nindent 2 }}
spec:
  replicas: {{ int64 .Values.learner.replicas }}
  {{- /* A learner has no port to probe. This delay lets each new pod start before the next old pod is stopped. */}}
  minReadySeconds: 30
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "bayesctr.componentLabels" $componentContext | nindent 6 }}
  template:
    metadata:
      {{- include "bayesctr.podMetadata" $componentContext | nindent 6 }}
    spec:
      {{- include "bayesctr.podSpec" (list . "-archive" .Values.learner) | nindent 6 }}
      {{- if include "bayesctr.archiveIsOnOneNode" . }}
      {{- include "bayesctr.archiveAffinity" . | nindent 6 }}
      {{- else }}
      {{- include "bayesctr.topologySpread" $componentContext | nindent 6 }}
      {{- end }}
      containers:
        - name: learner
          {{- include "bayesctr.servingContainer" . | nindent 10 }}
          {{- /* `bayesctr update` runs the learner. */}}
          args: [update]
          env:
            {{- include "bayesctr.env" . | trim | nindent 12 }}
          {{- include "bayesctr.archiveCredentials" . | nindent 10 }}
          resources:
            {{- toYaml .Values.learner.resources | nindent 12 }}
          volumeMounts:
            {{- include "bayesctr.volumeMounts" $componentContext | nindent 12 }}
      volumes:
        {{- include "bayesctr.volumes" $componentContext | nindent 8 }}
