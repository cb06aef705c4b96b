{{- $maxUnavailableByComponent := dict "service" .Values.service.maxUnavailable }}
{{- /* With a ReadWriteOnce archive, all learners must stop before any can move to another node, so they get no budget. */}}
{{- if not (include "bayesctr.archiveIsOnOneNode" .) }}
{{- $_ := set $maxUnavailableByComponent "learner" 1 }}
{{- end }}
{{- range $component, $maxUnavailable := $maxUnavailableByComponent }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "bayesctr.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $maxUnavailable }}
  {{- /* Without this policy, pods that are not ready because there is no model yet would block a node drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "bayesctr.componentLabels" (list $ $component) | nindent 6 }}
{{- end }}
