{{- with .Values.ingress }}
{{- if .enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "bayesctr.metadata" (list $ "service") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- /* List each path, because routing the prefix "/" would expose /metrics and the probes, which require no API key. */}}
          {{- $paths := list "/predict" "/feedback" "/status" }}
          {{- if .statusPage }}
          {{- $paths = concat $paths (list "/" "/overview" "/draws" "/page") }}
          {{- end }}
          {{- range $paths }}
          - path: {{ . }}
            pathType: {{ eq . "/page" | ternary "Prefix" "Exact" }}
            backend:
              service: {name: {{ include "bayesctr.fullname" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
