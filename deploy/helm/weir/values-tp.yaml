# Two servers, each one 70B model over four GPUs. The model is gated, so accept its licence, and first run:
#   kubectl create secret generic hf-token --from-literal=HF_TOKEN=...
vllm:
  model: meta-llama/Llama-3.3-70B-Instruct
  replicas: 2
  tensorParallelSize: 4
  args: [--max-model-len=32768]
  env:
    - name: HF_TOKEN
      valueFrom:
        secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}  # or from `existingSecret`
  cacheHostPath: /var/cache/weir  # 140 GB on each node; where host paths are forbidden, set `cacheClaim`
  startupSeconds: 3600  # a node's first start downloads them
  resources:
    requests: {cpu: "16", memory: 128Gi}
