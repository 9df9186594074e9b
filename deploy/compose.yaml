# The gateway, Redis, Prometheus and Grafana, before one of three fleets:
#   docker compose --profile sim up    three simulated replicas; no GPU
#   docker compose --profile gpu up    vLLM on GPUs 0 and 1, as two replicas
#   docker compose --profile tp up     vLLM on TP GPUs, as one tensor-parallel server
# Every replica answers to the name `vllm`, which is how the gateway and Prometheus find them.
name: weir

x-replica: &replica
  restart: unless-stopped
  networks:
    default:
      aliases: [vllm]

x-vllm: &vllm
  <<: *replica
  image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.35.0}
  entrypoint: [vllm, serve, "${MODEL:-Qwen/Qwen3-8B}", --port=8000, --shutdown-timeout=60, --disable-uvicorn-access-log]
  command: --enable-prompt-tokens-details ${VLLM_ARGS:-}
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
    VLLM_API_KEY: ${VLLM_API_KEY:-}
  volumes: [models:/root/.cache]
  shm_size: 16gb
  stop_grace_period: 75s
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    start_period: 15m

services:
  gateway:
    image: weir
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile, target: gateway}
    command: [serve, --config, /etc/weir/weir.yaml]
    environment:
      WEIR_API_KEY: ${WEIR_API_KEY:-}
      WEIR_ADMIN_KEY: ${WEIR_ADMIN_KEY:-}
      WEIR_BACKEND_API_KEY: ${VLLM_API_KEY:-}
    # The folder, not the file: an editor that replaces the file would cut a single-file mount off from it.
    volumes: [./config:/etc/weir:ro]
    ports: ["${WEIR_BIND:-127.0.0.1}:8080:8080"]
    depends_on: [redis]
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]  # the working directory, where budgets are saved while Redis is away
    cap_drop: [ALL]
    stop_grace_period: 70s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]

  sim:
    <<: *replica
    profiles: [sim]
    image: weir:full
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile, target: full}
    command: [sim, llama-8b-h100, --host, 0.0.0.0, --port, "8000", --replicas, "1"]
    deploy: {replicas: 3}

  vllm-0:
    <<: *vllm
    profiles: [gpu]
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}

  vllm-1:
    <<: *vllm
    profiles: [gpu]
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}

  vllm-tp:
    <<: *vllm
    profiles: [tp]
    command: --tensor-parallel-size=${TP:-2} --enable-prompt-tokens-details ${VLLM_ARGS:-}
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, count: "${TP:-2}", capabilities: [gpu]}]}}

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes"]
    volumes: [redis:/data]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/weir/files/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/weir.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/weir.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/weir.yaml:ro
      - ./helm/weir/files/dashboard.json:/etc/grafana/dashboards/weir.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  models:
  prometheus:
  redis:
