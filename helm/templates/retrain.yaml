{{- /* The scheduled `bayesctr retrain`. With retrain.engine=spark, its pod is the Spark driver. */}}
{{- if .Values.retrain.enabled }}
{{- $componentContext := list . "retrain" }}
{{- $retrain := .Values.retrain }}
{{- $usesSpark := include "bayesctr.usesSpark" . -}}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "bayesctr.metadata" $componentContext | nindent 2 }}
spec:
  schedule: {{ quote $retrain.schedule }}
  timeZone: {{ quote $retrain.timeZone }}
  suspend: {{ $retrain.suspend }}
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 3
  jobTemplate:
    metadata:
      labels:
        {{- include "bayesctr.componentLabels" $componentContext | nindent 8 }}
    spec:
      activeDeadlineSeconds: {{ int64 $retrain.deadlineSeconds }}
      backoffLimit: {{ int64 $retrain.retries }}
      podFailurePolicy:
        rules:
          {{- /* Exit status 3 means that the validation gate rejected the model, so do not retry. */}}
          - action: FailJob
            onExitCodes: {containerName: retrain, operator: In, values: [3]}
          {{- /* An eviction does not count toward backoffLimit. */}}
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
      template:
        metadata:
          {{- include "bayesctr.podMetadata" $componentContext | nindent 10 }}
        spec:
          {{- if include "bayesctr.archiveIsOnOneNode" . }}
          {{- /* The pod must run on the learners' node, so it uses their nodeSelector and tolerations. */}}
          {{- include "bayesctr.podSpec" (list . "-archive" .Values.learner) | nindent 10 }}
          {{- include "bayesctr.archiveAffinity" . | nindent 10 }}
          {{- else }}
          {{- include "bayesctr.podSpec" (list . (empty $usesSpark | ternary "-archive" "-spark") $retrain) | nindent 10 }}
          {{- end }}
          restartPolicy: Never
          containers:
            - name: retrain
              {{- include (empty $usesSpark | ternary "bayesctr.servingContainer" "bayesctr.trainerContainer") . | nindent 14 }}
              args:
                - retrain
                {{- range $retrain.logs }}
                - {{ quote . }}
                {{- end }}
                {{- with $retrain.since }}
                - {{ printf "--since=%s" . | quote }}
                {{- end }}
                - --engine={{ $retrain.engine }}
                {{- if $usesSpark }}
                - --master=k8s://https://kubernetes.default.svc:443
                - --tasks={{ int64 $retrain.spark.executors }}
                {{- end }}
                {{- range $retrain.extraArgs }}
                - {{ include "bayesctr.formatValue" . | quote }}
                {{- end }}
              env:
                {{- include "bayesctr.env" . | trim | nindent 16 }}
                {{- if $usesSpark }}
                - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                - {name: SPARK_CONF_DIR, value: /etc/spark}
                {{- /* This pod owns the executor pods, so they are deleted with it. */}}
                - name: PYSPARK_SUBMIT_ARGS
                  value: >-
                    --conf spark.kubernetes.driver.pod.name=$(POD_NAME)
                    --conf spark.driver.host=$(POD_IP)
                    pyspark-shell
                {{- end }}
              {{- include "bayesctr.archiveCredentials" . | nindent 14 }}
              resources:
                {{- toYaml $retrain.resources | nindent 16 }}
              volumeMounts:
                {{- include "bayesctr.volumeMounts" $componentContext | nindent 16 }}
                {{- if $usesSpark }}
                - {name: spark, mountPath: /etc/spark, readOnly: true}
                {{- end }}
          volumes:
            {{- include "bayesctr.volumes" $componentContext | nindent 12 }}
            {{- if $usesSpark }}
            - name: spark
              configMap: {name: {{ include "bayesctr.fullname" . }}-spark}
            {{- end }}
{{- end }}
