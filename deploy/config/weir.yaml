# The gateway of compose.yaml, which picks up changes as they are saved. docs/configuration.md lists every key.
version: 1
host: 0.0.0.0
port: 8080
backends: [dns+http://vllm:8000]
redis: redis://redis:6379
slo: {ttft: 1s, tpot: 50ms}
grace_period: 60s
