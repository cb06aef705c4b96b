{{- /* The pod of `helm test`, which runs files/check.py against the service. */}}
{{- $componentContext := list . "test" -}}
apiVersion: v1
kind: Pod
metadata:
  {{- $hook := dict "annotations" (dict "helm.sh/hook" "test") }}
  {{- merge (include "bayesctr.metadata" $componentContext | fromYaml) $hook (include "bayesctr.podMetadata" $componentContext | fromYaml) | toYaml | nindent 2 }}
spec:
  {{- include "bayesctr.podSpec" (list . "" .Values.service) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "bayesctr.servingContainer" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/check.py" | nindent 10 }}
      args: ["http://{{ include "bayesctr.fullname" . }}:{{ int64 .Values.service.port }}"]
      env:
        - name: BAYESCTR_API_KEY
          valueFrom:
            secretKeyRef: {{ include "bayesctr.apiKeyRef" . }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 512Mi}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}
