# In these comments, "Empty:" describes what applies if a value is left empty.

# Overrides the prefix of all resource names.
fullnameOverride: ""

# No image is published. Build and push your own: see docs/guides/kubernetes.md.
# The defaults refer to images that are already loaded on the nodes.
image:
  # Built from the Dockerfile's target `serving`.
  repository: localhost/bayesctr-serving
  # Built from the target `trainer`. Only retraining on Spark uses it.
  trainerRepository: localhost/bayesctr-trainer
  # The tag of both images. Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets that hold the credentials of a container registry.
  pullSecrets: []

apiKey:
  # A Secret with one or more comma-separated API keys. Empty: the chart generates a key once.
  # Required with `helm template` or Argo CD, which would otherwise generate a new key at each rendering.
  existingSecret: ""
  # The entry to read from that Secret.
  existingSecretKey: api-key

# The prefix of the Redis keys, so that releases can share an external Redis. It is unrelated to
# the Kubernetes namespace.
modelNamespace: default
# The format of the application log: `json` or `text`.
logFormat: json
# Additional environment variables for the service, the learner, retraining and Spark's executors,
# as in a container's `env`:
#   - {name: BAYESCTR_FTRL_ALPHA, value: "0.02"}
extraEnv: []

service:
  # The number of pods, when autoscaling is disabled.
  replicas: 2
  # Worker processes in each pod. Each can use one core, and has its own copy of the model.
  workers: 1
  # False: a pod gets no traffic until it has a model. True: a pod gets traffic immediately, and
  # /predict returns 503 until it has a model. Set it to true for a first install with `--wait`, or to
  # collect feedback before the first model. Afterwards set it to false, because each new pod would
  # otherwise reject requests while it loads the model.
  readyWithoutModel: false
  # Seconds that a terminating pod keeps serving, so that proxies can remove it from their endpoints.
  preStopSeconds: 10
  # Seconds that a new pod has to compile its kernels and listen, before it is restarted.
  startupSeconds: 600
  # The Service type. Any type except ClusterIP also exposes /metrics, which requires no API key.
  type: ClusterIP
  port: 8000
  # Annotations of the Service.
  annotations: {}
  autoscaling:
    # Autoscaling requires metrics-server. Without it, the pod count stays at minReplicas.
    enabled: true
    minReplicas: 2
    maxReplicas: 10
    # Target CPU use, in percent of the CPU request. A lower value leaves more capacity for bursts.
    targetCpuPercent: 60
  # The number or percentage of pods that node drains may evict at the same time.
  maxUnavailable: 1
  # Node labels over which to spread the service pods, and the learners unless their archive is
  # ReadWriteOnce. A label that the nodes lack, such as topology.kubernetes.io/zone, disables spreading.
  spreadOver: [kubernetes.io/hostname]
  # A worker holds up to three copies of the model while it loads one. A CPU limit would add latency.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

ingress:
  # Also add the controller's namespace to networkPolicy.clientNamespaces.
  enabled: false
  # Empty: the cluster's default class.
  className: ""
  # The host name. Required if the Ingress is enabled.
  host: ""
  # A Secret with the host's certificate. Leave it empty only if TLS terminates in front of the
  # controller, because each request carries the API key.
  tlsSecret: ""
  # Also routes the status page, besides /predict, /feedback and /status. /metrics is never exposed.
  statusPage: false
  # Annotations of the Ingress. Use them to make the controller accept 8 MB bodies, and close idle
  # connections to the service within 650 s, which is the service's keep-alive timeout.
  annotations: {}

# The process that joins clicks to impressions, archives them and updates the live model.
learner:
  # The number of pods. One is active, and the others are standbys.
  replicas: 2
  # Seconds that an impression waits for its click. A higher value joins more clicks, but delays learning.
  joinWindowSeconds: 300
  # Seconds that event ids are stored, to detect duplicates and late clicks. A higher value uses more memory.
  retentionSeconds: 3600
  # MiB of feedback in Redis, above which /feedback rejects impressions.
  # 0: a third of the bundled Redis's maxmemory, or 1 GB with an external Redis.
  streamMaxMib: 0
  # Fields to archive beyond those that the live model reads.
  keepFields: []
  # The event ids need up to 64 bytes × impressions per second × retentionSeconds.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# The labeled impressions that the learner writes and retraining reads.
archive:
  # An object store, such as s3://bucket/archive. Empty: the volume below.
  uri: ""
  # A Secret whose entries become environment variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  existingSecret: ""
  # Annotations that give a cloud identity to the service accounts of pods that use the archive.
  serviceAccountAnnotations: {}
  # Days after which archive files are deleted. 0: never, and learning stops if the volume fills.
  retentionDays: 0
  # The volume is preserved when the release is uninstalled.
  volume:
    # ReadWriteOnce puts the learners and retraining on one node. ReadWriteMany lets them spread.
    accessMode: ReadWriteOnce
    size: 20Gi
    # Empty: the cluster's default class.
    storageClass: ""
    # An existing volume claim to use instead. Set accessMode to match it.
    existingClaim: ""
  # Additional volumes for the pods that use the archive, such as older click logs or credentials.
  extraVolumes: []
  extraVolumeMounts: []

# Trains on the archive with the live model's spec, and publishes the new model if it passes the
# validation gate, which compares it with the live model.
retrain:
  enabled: true
  # A cron schedule. A run is skipped if the previous one is still in progress.
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  # Suspends the schedule. Jobs can still be created manually.
  suspend: false
  # The oldest data to train on: a duration such as 30d or 12h, or a time. Empty: all data.
  since: 30d
  # Paths or URIs of click logs to train on besides the archive. `since` applies to them too.
  logs: []
  # Additional options of `bayesctr retrain`, such as [--sweeps, "200"].
  extraArgs: []
  # Seconds after which a run is stopped.
  deadlineSeconds: 21600
  # The number of retries after a failure. A rejection by the validation gate is never retried.
  retries: 1
  # `local` trains in the job's pod. `spark` makes that pod the driver of executor pods, which
  # need archive.uri or a ReadWriteMany volume.
  engine: local
  # Training uses one thread for each core of the CPU limit. For memory, see docs/guides/large-logs.md.
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 4Gi}
  # With a ReadWriteOnce archive, the learner's nodeSelector and tolerations apply instead.
  nodeSelector: {}
  tolerations: []
  spark:
    # The number of executor pods. Each runs one task, and all must run at the same time.
    executors: 2
    # CPU cores of each executor.
    cores: 2
    # MiB of an executor's Java heap, and MiB for its Python process, which holds the rows.
    heapMib: 1024
    pythonMib: 4096
    # Seconds to wait for all executors, including node provisioning and the image pull.
    startupSeconds: 600
    # Additional Spark settings, by name. They override the chart's settings.
    conf: {}
    # Scheduling constraints of the executor pods.
    nodeSelector: {}
    tolerations: []

redis:
  # A Secret with the password. Empty: the bundled Redis gets a generated password, and an external
  # Redis is used without a password. Required for the bundled Redis if you use `helm template` or
  # Argo CD, which would otherwise generate a new password at each rendering.
  existingSecret: ""
  # The entry to read from that Secret.
  existingSecretKey: redis-password
  external:
    # If set, this Redis replaces the bundled one. The URL must not contain a password. `rediss` is TLS.
    #   rediss://USER@HOST:6379/0
    #   rediss+sentinel://USER@HOST:26379,HOST:26379/MASTER/0
    url: ""
    # The entry of redis.existingSecret with the Sentinels' password, if they have one.
    sentinelPasswordKey: ""
    # A Secret whose entry ca.crt is the CA certificate that verifies Redis. Empty: the system's trust store.
    caSecret: ""
  # The Redis that the chart runs: one pod, with an append-only file and no key eviction.
  bundled:
    # Docker's official image.
    image: docker.io/library/redis:8.2
    # The pod's memory in MiB. maxmemory is 60% of it, to leave memory for append-only file rewrites.
    memoryMib: 2048
    # The pod's CPU request.
    cpu: 250m
    # `everysec` can lose a second of feedback in a crash. `always` loses none, and is slower.
    appendfsync: everysec
    # The volume is preserved when the release is uninstalled.
    volume:
      # At least three times memoryMib, for the append-only file and its rewrite.
      size: 8Gi
      # Empty: the cluster's default class.
      storageClass: ""
      # An existing volume claim to use instead.
      existingClaim: ""
    nodeSelector: {}
    tolerations: []

networkPolicy:
  enabled: true
  # Namespaces whose pods may call the service, in addition to the release's namespace. List those of
  # the bidders, the ingress controller and Prometheus.
  clientNamespaces: []
  # Additional clients of the service, as in a NetworkPolicy's `from`. A load balancer needs an ipBlock.
  clients: []
  # Allowed destinations besides DNS and the release's pods, as in a NetworkPolicy's `egress`.
  # Empty: the pods that need an external Redis, an object store or the API server may connect to any
  # destination, and the other pods only to DNS and the release's pods.
  egress: []

monitoring:
  # serviceMonitor and alerts require the Prometheus Operator.
  serviceMonitor:
    enabled: false
    # Seconds between scrapes.
    intervalSeconds: 30
    # Labels by which your Prometheus selects ServiceMonitors.
    labels: {}
  alerts:
    enabled: false
    # Labels by which your Prometheus selects PrometheusRules.
    labels: {}
  # A ConfigMap with the dashboard, which Grafana's dashboard sidecar loads.
  dashboard:
    enabled: false
    # Labels by which the sidecar selects the ConfigMap.
    labels:
      grafana_dashboard: "1"

# podLabels, podAnnotations and priorityClassName apply to every pod.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
# The containers' user and group ids, and the volumes' group id. Set them to null if the cluster assigns them.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
