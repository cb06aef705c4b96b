{{- /* Selects the pods of the listed components. Takes (list $ COMPONENT...). */}}
{{- define "bayesctr.componentSelector" -}}
matchLabels:
  {{- include "bayesctr.selectorLabels" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ rest . | toJson }}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy -}}
# Denies all traffic by default, except DNS and egress to the pods of this release.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "bayesctr.metadata" (list . "default") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "bayesctr.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - podSelector:
            matchLabels:
              {{- include "bayesctr.selectorLabels" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "bayesctr.metadata" (list . "service") | nindent 2 }}
spec:
  podSelector:
    {{- include "bayesctr.componentSelector" (list . "service") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
      from:
        - podSelector: {}
        {{- range $policy.clientNamespaces }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- end }}
        {{- with $policy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

{{- if not .Values.redis.external.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "bayesctr.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    {{- include "bayesctr.componentSelector" (list . "redis") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379, protocol: TCP}]
      from:
        - podSelector:
            {{- include "bayesctr.componentSelector" (list . "service" "learner" "retrain") | nindent 12 }}
{{- end }}

{{- if include "bayesctr.usesSpark" . }}
---
# The Spark driver (the retraining pod) and the executors all connect to each other, on random ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "bayesctr.metadata" (list . "spark") | nindent 2 }}
spec:
  podSelector:
    {{- include "bayesctr.componentSelector" (list . "retrain" "executor") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP}]
      from:
        - podSelector:
            {{- include "bayesctr.componentSelector" (list . "retrain" "executor") | nindent 12 }}
{{- end }}

{{- /*
Collect the components that connect to an external Redis, an object store or the API server. If
networkPolicy.egress is set, its rules apply to the service, the learner, retraining and the executors.
*/}}
{{- $egressComponents := list }}
{{- if or .Values.redis.external.url $policy.egress }}
{{- $egressComponents = concat $egressComponents (list "service" "learner" "retrain") }}
{{- end }}
{{- if or .Values.archive.uri $policy.egress }}
{{- $egressComponents = concat $egressComponents (list "learner" "retrain" "executor") }}
{{- end }}
{{- if contains "://" (join " " .Values.retrain.logs) }}
{{- $egressComponents = concat $egressComponents (list "retrain" "executor") }}
{{- end }}
{{- if include "bayesctr.usesSpark" . }}
{{- $egressComponents = append $egressComponents "retrain" }}
{{- end }}
{{- if $egressComponents }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "bayesctr.metadata" (list . "egress") | nindent 2 }}
spec:
  podSelector:
    {{- include "bayesctr.componentSelector" (prepend (uniq $egressComponents) .) | nindent 4 }}
  policyTypes: [Egress]
  egress:
    {{- /* The default is one empty rule, which allows all destinations. */}}
    {{- $policy.egress | default (list dict) | toYaml | nindent 4 }}
{{- end }}
{{- end }}
