# Two servers, each one 70B model over four GPUs.
vllm:
  model: meta-llama/Llama-3.3-70B-Instruct
  replicas: 2
  tensorParallelSize: 4
  args: [--max-model-len=32768]
  startupSeconds: 1200
  resources:
    requests: {cpu: "16", memory: 128Gi}
