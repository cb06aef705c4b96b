{{- /* The pods of the HTTP service. $componentContext is the argument of the shared templates in _pods.tpl. */}}
{{- $componentContext := list . "service" }}
{{- $service := .Values.service -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "bayesctr.metadata" $componentContext | nindent 2 }}
spec:
  {{- if not $service.autoscaling.enabled }}
  replicas: {{ int64 $service.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "bayesctr.componentLabels" $componentContext | nindent 6 }}
  template:
    metadata:
      {{- include "bayesctr.podMetadata" $componentContext | nindent 6 }}
    spec:
      {{- include "bayesctr.podSpec" (list . "" $service) | nindent 6 }}
      {{- include "bayesctr.topologySpread" $componentContext | nindent 6 }}
      {{- /* After the preStop sleep, the service takes up to 17 s to drain and shut down, which 30 s covers. */}}
      terminationGracePeriodSeconds: {{ add $service.preStopSeconds 30 }}
      containers:
        - name: service
          {{- include "bayesctr.servingContainer" . | nindent 10 }}
          args: [serve, --host, 0.0.0.0, --port, "8000", --workers, "{{ int64 $service.workers }}"]
          env:
            - name: BAYESCTR_API_KEY
              valueFrom:
                secretKeyRef: {{ include "bayesctr.apiKeyRef" . }}
            {{- include "bayesctr.env" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            {{- /* The divisor is periodSeconds. */}}
            failureThreshold: {{ div $service.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: {{ $service.readyWithoutModel | ternary "/healthz" "/readyz" }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, "{{ int64 $service.preStopSeconds }}"]
          resources:
            {{- toYaml $service.resources | nindent 12 }}
          volumeMounts:
            {{- include "bayesctr.volumeMounts" $componentContext | nindent 12 }}
      volumes:
        {{- include "bayesctr.volumes" $componentContext | nindent 8 }}
