imagePullSecrets: []

gateway:
  replicas: 2
  image:
    repository: weir  # build deploy/Dockerfile and push it where your cluster can pull it
    tag: ""  # the chart's appVersion
  # weir.yaml: any key of docs/configuration.md. The chart adds the address, its replicas, Redis and the grace period.
  # Gateways pick up a change without restarting.
  config:
    slo: {ttft: 1s, tpot: 50ms}
  # A Secret whose keys become environment variables: WEIR_API_KEY, WEIR_ADMIN_KEY, WEIR_BACKEND_API_KEY,
  # WEIR_REDIS_URL, and any ${NAME} used in `config`.
  existingSecret: ""
  env: []  # such as OTEL_EXPORTER_OTLP_ENDPOINT
  drainSeconds: 120  # how long streams may take to finish at shutdown
  service: {type: ClusterIP, port: 8080, annotations: {}}
  # A gateway uses one core at most. There is no CPU limit, because throttling would pause every stream.
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

vllm:
  enabled: true  # false: list your own replicas in gateway.config.backends
  model: Qwen/Qwen3-8B
  replicas: 2
  tensorParallelSize: 1  # also the GPUs of each pod
  args: []  # more flags for `vllm serve`, such as those that `weir size` prints
  image: {repository: vllm/vllm-openai, tag: v0.35.0}
  existingSecret: ""  # with HF_TOKEN and VLLM_API_KEY
  env: []
  cacheClaim: ""  # a ReadWriteMany claim for weights and compiled kernels; without one each start downloads them
  startupSeconds: 900
  livenessPath: /health_generate  # finds a frozen engine; use /health where vLLM lacks it (0.26)
  drainSeconds: 120
  # With no GPU to spare, a rollout must be free to stop one pod first.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  sharedMemory: 16Gi
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: "4", memory: 32Gi}
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

redis:
  enabled: true  # false: run without, or name your own in WEIR_REDIS_URL
  image: {repository: redis, tag: 7.4-alpine}
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 512Mi}

# Only the gateways may reach Redis, and only they and Prometheus the replicas: vLLM's key does not guard every route.
networkPolicy:
  enabled: true
  monitoringNamespace: monitoring

# `serviceMonitor` and `rules` need the Prometheus Operator.
monitoring:
  serviceMonitor: true
  rules: true  # they cover every release, so one release in a cluster is enough
  dashboard: true  # a ConfigMap for Grafana's sidecar
  labels: {}  # those by which your Prometheus selects monitors and rules
  interval: 15s
  attainmentTarget: 0.95

# `weir autoscale` writes this section.
autoscaling:
  enabled: false
  kind: keda  # or hpa, with prometheus-adapter
  signal: demand  # or inflight, waiting, kv
  threshold: 0.8  # of the signal, per replica
  minReplicas: 1
  maxReplicas: 8
  scaleDownWindowSeconds: 600
  prometheusAddress: http://prometheus-operated.monitoring.svc:9090
  query: ""  # for KEDA, in place of the signal's own: a sum over the fleet
