{{- /* The bundled Redis, which is used unless redis.external.url is set. */}}
{{- if not .Values.redis.external.url }}
{{- $componentContext := list . "redis" }}
{{- $redis := .Values.redis.bundled }}
{{- $name := printf "%s-redis" (include "bayesctr.fullname" .) -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "bayesctr.metadata" $componentContext | nindent 2 }}
spec:
  selector:
    {{- include "bayesctr.componentLabels" $componentContext | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "bayesctr.metadata" $componentContext | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  {{- /* With OrderedReady, a pod that cannot start would block the upgrade that fixes it. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "bayesctr.componentLabels" $componentContext | nindent 6 }}
  template:
    metadata:
      {{- include "bayesctr.podMetadata" $componentContext | nindent 6 }}
    spec:
      {{- include "bayesctr.podSpec" (list . "" $redis) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: redis
          {{- include "bayesctr.container" (list . $redis.image) | nindent 10 }}
          {{- /* Passing the password as a hash on stdin avoids quoting it, and hides it from `ps`. redis-cli reads REDISCLI_AUTH too. */}}
          command:
            - sh
            - -ec
            - |
              : "${REDISCLI_AUTH:?is empty. Put a password in the Secret.}"
              hash=$(printf %s "$REDISCLI_AUTH" | sha256sum | cut -c 1-64)
              exec redis-server - <<END
              user default on #$hash ~* &* +@all
              bind * -::*
              port 6379
              dir /var/lib/redis
              maxmemory {{ include "bayesctr.redisMaxMib" . }}mb
              maxmemory-policy noeviction
              appendonly yes
              appendfsync {{ $redis.appendfsync }}
              auto-aof-rewrite-min-size 256mb
              rdbcompression no
              save ""
              END
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {{ include "bayesctr.redisPasswordRef" . }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli -p 6379 ping | grep -qx PONG]
            periodSeconds: 5
            timeoutSeconds: 5
          {{- /* Unlike PING, a TCP probe succeeds while Redis loads its data, so a slow load causes no restart. */}}
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: {{ quote $redis.cpu }}, memory: {{ int64 $redis.memoryMib }}Mi}
            limits: {memory: {{ int64 $redis.memoryMib }}Mi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /var/lib/redis}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: data
          persistentVolumeClaim:
            claimName: {{ $redis.volume.existingClaim | default $name | quote }}
{{- end }}
