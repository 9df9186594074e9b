# Every key of version 1.
version: 1
host: 127.0.0.1
port: 8080
log_level: info
request_log: ${REQUEST_LOG}
grace_period: 5s
backends:
  - ${FIRST}
  - {url: "${SECOND}", api_key: second-key, ca_file: "${CA_FILE}", ranks: 1, draining: true}
backend_api_key: backend-key
backend_ca_file: ${CA_FILE}
ranks: auto
stall_timeout: 2m
resume_streams: true
limits:
  max_body_bytes: 1MiB
  max_held_bytes: 8MiB
  max_header_bytes: 32KiB
  max_queued_bytes: 64MiB
  max_json_depth: 32
  max_json_nodes: 10000
  max_json_values: 100000
  max_attempts: 2
  receive_timeout: 60s
  send_timeout: 60s
  idle_timeout: 60s
  connect_timeout: 30s
  hold_timeout: 60s
policy: lmetric
slo: ttft=60s,tpot=10s
shedding: size-blind
max_inflight: 64
max_queue: 128
queue_timeout: 60s
models:
  llama:
    slo: {ttft: 50s, tpot: 9s, e2e: 2m}
classes:
  batch: {priority: 10, slo: none, queue_timeout: 5m}
experiment:
  name: configured
  arms:
    - round-robin:max_inflight=32
    - {policy: slack, name: tuned, shedding: goodput, max_inflight: 48, max_queue: 96, queue_timeout: 50s}
  slice: 500ms
  washout: 50ms
  cooldown: 50ms
  guardrail: 0.01
  duration: 1h
  metric: goodput
  seed: 7
api_keys: [plain-key]
tenants:
  reports:
    api_keys: [reports-key]
    models: [llama]
    class: batch
    share: 3
    requests_per_minute: 6000
    tokens_per_minute: 2000000
    cache_salt: reports-salt
  slow: {api_keys: slow-key, requests_per_minute: 1}
admin_key: admin-key
redis: ${REDIS_URL:-}
redis_prefix: pinned
prefix_hash_key: hash-key
