{{- /* For retraining on Spark: its settings, the executors' pod template, and the driver's permission to manage pods. */}}
{{- if include "bayesctr.usesSpark" . }}
{{- $spark := .Values.retrain.spark }}
{{- $executorContext := list . "executor" }}
{{- $conf := dict
  "spark.authenticate" true
  "spark.network.crypto.enabled" true
  "spark.ui.enabled" false
  "spark.dynamicAllocation.enabled" false
  "spark.executor.instances" $spark.executors
  "spark.executor.cores" $spark.cores
  "spark.task.cpus" $spark.cores
  "spark.executor.memory" (printf "%dm" (int64 $spark.heapMib))
  "spark.executor.memoryOverhead" (printf "%dm" (int64 $spark.pythonMib))
  "spark.scheduler.maxRegisteredResourcesWaitingTime" (printf "%ds" (int64 $spark.startupSeconds))
  "spark.kubernetes.namespace" .Release.Namespace
  "spark.kubernetes.container.image" (include "bayesctr.image" (list . .Values.image.trainerRepository))
  "spark.kubernetes.container.image.pullPolicy" .Values.image.pullPolicy
  "spark.kubernetes.executor.limit.cores" $spark.cores
  "spark.kubernetes.executor.podTemplateFile" "/etc/spark/executor.yaml"
  "spark.kubernetes.executor.disableConfigMap" true
  "spark.kubernetes.driver.service.deleteOnTermination" false
  "spark.kubernetes.driver.ownPersistentVolumeClaim" false
  "spark.kubernetes.driver.reusePersistentVolumeClaim" false
}}
{{- range $name, $value := $spark.conf }}
{{- $_ := set $conf $name $value }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "bayesctr.metadata" (list . "spark") | nindent 2 }}
data:
  spark-defaults.conf: |
    {{- range $name, $value := $conf }}
    {{ $name }} {{ include "bayesctr.formatValue" $value }}
    {{- end }}
  executor.yaml: |
    apiVersion: v1
    kind: Pod
    metadata:
      {{- include "bayesctr.podMetadata" $executorContext | nindent 6 }}
    spec:
      {{- include "bayesctr.podSpec" (list . "-archive" $spark) | nindent 6 }}
      containers:
        - name: executor
          {{- include "bayesctr.trainerContainer" . | nindent 10 }}
          env: {{ toJson .Values.extraEnv }}
          {{- include "bayesctr.archiveCredentials" . | nindent 10 }}
          volumeMounts:
            {{- include "bayesctr.volumeMounts" $executorContext | nindent 12 }}
      volumes:
        {{- include "bayesctr.volumes" $executorContext | nindent 8 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "bayesctr.metadata" (list . "spark") | nindent 2 }}
rules:
  {{- /* With the settings in spark-defaults.conf, the driver creates no Service, ConfigMap or volume claim. */}}
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "bayesctr.metadata" (list . "spark") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "bayesctr.fullname" . }}-spark}
subjects:
  - {kind: ServiceAccount, name: {{ include "bayesctr.fullname" . }}-spark, namespace: {{ quote .Release.Namespace }}}
{{- end }}
