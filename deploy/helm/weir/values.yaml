imagePullSecrets: []

gateway:
  replicas: 2
  image:
    repository: weir  # build deploy/Dockerfile and push it where your cluster can pull it
    tag: ""  # the chart's appVersion
  # weir.yaml: any key of docs/configuration.md. The chart adds the address, its replicas, Redis and the grace period.
  # Gateways pick up a change without restarting. `limits.max_held_bytes` is a quarter of the memory limit unless set.
  config: {}
    # slo: {ttft: 1s, tpot: 50ms}  # the default, which yours replaces whole; `ttft: 1s+60ms/1k` grows with the prompt
    # shedding: none  # hold and reorder, and refuse nothing for the SLO's sake
    # session_wait: 120s  # the longest that an agent's session waits for room in the cache
    # cors_origins: [https://app.example.com]
    # pools:  # with `vllm.pool: stable`
    #   canary: {backends: ["dns+http://canary-vllm.llm.svc:8000"]}
    #   provider: {external: true, model: qwen3-8b, backends: [{url: https://api.example.com/v1, api_key: "${PROVIDER_KEY}"}]}
    # models:
    #   Qwen/Qwen3-8B: {aliases: [gpt-4o], pools: {stable: 90, canary: 10}, overflow: [provider]}
  # A Secret whose keys become environment variables: WEIR_API_KEY, WEIR_ADMIN_KEY, WEIR_BACKEND_API_KEY,
  # WEIR_REDIS_URL, and any ${NAME} used in `config`.
  existingSecret: ""
  secretKeys: {}  # more variables, from other Secrets: `PROVIDER_KEY: {name: provider, key: token}`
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
  enabled: true  # false: list your own replicas in gateway.config.backends or .pools
  pool: ""  # the pool that these replicas join; without one they are the top-level backends
  model: Qwen/Qwen3-8B
  replicas: 2
  tensorParallelSize: 1  # also the GPUs of each pod
  args: []  # more flags for `vllm serve`, such as those that `weir size` prints
  image: {repository: vllm/vllm-openai, tag: v0.35.0}
  existingSecret: ""  # with HF_TOKEN and VLLM_API_KEY
  env: []
  cacheClaim: ""  # a ReadWriteMany claim for weights and compiled kernels
  cacheHostPath: ""  # or a folder on each node; with neither, each start downloads them
  startupSeconds: 900
  livenessPath: /health  # /health_generate also restarts a frozen engine, from vLLM 0.35, and spares a paused one
  drainSeconds: 120
  rollingUpdate: {}  # maxSurge is 1. maxUnavailable is 1, or 0 if there may be a single replica
  sharedMemory: 16Gi
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: "4", memory: 32Gi}
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# More models behind the same gateways, each a Deployment RELEASE-NAME-vllm with an autoscaler of its own. An entry takes
# the keys of `vllm`, and inherits those that it leaves out, except `args` and `pool`. So does its `autoscaling`.
extraModels: {}
#  coder: {model: Qwen/Qwen2.5-Coder-7B-Instruct, replicas: 1, autoscaling: {maxReplicas: 4}}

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
  otherReleases: []  # in this namespace, whose gateways have these replicas as a pool

# `auto` makes an object if the cluster has the Prometheus Operator. `helm template` cannot tell, so give it `true`.
monitoring:
  serviceMonitor: auto
  rules: auto  # they cover every release, so one release in a cluster is enough
  dashboard: true  # a ConfigMap for Grafana's sidecar
  labels: {}  # by which Prometheus selects them; kube-prometheus-stack needs `release: ITS_RELEASE_NAME`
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
  models: []  # the names whose load counts; by default the model's, or those of --served-model-name
  query: ""  # for KEDA, in place of the signal's own and its safeguards: a sum over the fleet
