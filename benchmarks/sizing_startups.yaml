# Figures from start-up logs that users of vLLM published on GitHub. Where no address is given, the logged numbers find them.
# `gpu` is left out where the log does not show the GPU's size or its flags in full. Before 0.21 the logged tokens of a
# hybrid or windowed model mean something else, so its concurrency is given. `too_low` marks a miss of over 5%.
- {model: "Qwen3-8B, first start", gpu: rtx-4090, vllm: "0.32", length: 32768, weights_gib: 15.27,
   concurrency: 0.8916, too_low: true, flags: {gpu_memory_utilization: 0.9}}  # it failed: "estimated maximum model length is 29216"
- {model: "Qwen3-8B, restart", gpu: rtx-4090, vllm: "0.32", length: 32768, cache_gib: 5.01, tokens: 36480,
   flags: {gpu_memory_utilization: 0.9, restart: true}}
- {model: "Qwen3-8B, eager", gpu: rtx-4090, vllm: "0.32", length: 32768, tokens: 39504,
   flags: {gpu_memory_utilization: 0.9, enforce_eager: true}}
# These two excerpts do not show whether they compiled. The first is github.com/LMCache/LMCache/issues/3430.
# Their versions are known from the line numbers that vLLM logs.
- {model: "Qwen3-8B, first start or not", gpu: rtx-4090, vllm: "0.21", length: 16384, cache_gib: 6.37, tokens: 46368,
   too_low: true, flags: {gpu_memory_utilization: 0.9764}}
- {model: "Qwen3-8B AWQ, first start or not", quantization: awq, gpu: 23.56GiB, vllm: "0.33", length: 16384,
   cache_gib: 12.17, tokens: 88624, too_low: true, flags: {gpu_memory_utilization: 0.8}}
- {model: Qwen3-8B FP8, quantization: fp8, gpu: a10g, vllm: "0.29", length: 32768, weights_gib: 8.9, cache_gib: 9.36,
   tokens: 136272, flags: {kv_cache_dtype: fp8}}
- {model: Qwen3.5-4B, gpu: l4, vllm: "0.29", length: 32768, weights_gib: 8.68, cache_gib: 9.1, tokens: 267842}
- {model: "Qwen2.5-7B, share 0.9, first start", gpu: l4, vllm: "0.34", length: 8192, tokens: 70656,
   flags: {gpu_memory_utilization: 0.9}}
- {model: "Qwen2.5-7B, share 0.9, restart", gpu: l4, vllm: "0.34", length: 8192, tokens: 78848,
   flags: {gpu_memory_utilization: 0.9, restart: true}}
- {model: "Qwen2.5-7B, restart", gpu: l4, vllm: "0.34", length: 8192, weights_gib: 14.29, tokens: 96256,
   flags: {restart: true}}  # it follows the two above
- {model: "Qwen2.5-7B AWQ, share 0.9", quantization: awq, gpu: l4, vllm: "0.34", length: 8192, weights_gib: 5.29,
   tokens: 237568, flags: {gpu_memory_utilization: 0.9}}

# The next two GPUs are inferred from the share that each log gives its CUDA graphs.
- {model: Gemma-4-31B, gpu: rtx-pro-6000, vllm: "0.23", length: 32768, weights_gib: 58.99, cache_gib: 28.41, tokens: 97541,
   flags: {gpu_memory_utilization: 0.94, max_num_seqs: 20}}
- {model: Nemotron-Cascade-2-30B NVFP4, quantization: modelopt_fp4, gpu: 93.1GiB, vllm: "0.19", length: 262144,
   weights_gib: 18.03, cache_gib: 68.97, concurrency: 86.16,
   flags: {gpu_memory_utilization: 0.95, max_num_seqs: 40, kv_cache_dtype: fp8, restart: true}}
- {model: Gemma-4-26B-A4B, vllm: "0.19", length: 131072, weights_gib: 48.5}
- {model: Granite-4.0-H-1B, vllm: "0.19", length: 4096, weights_gib: 2.72, cache_gib: 4.09, concurrency: 66.95}
- {model: LFM2.5-1.2B, vllm: "0.26", length: 32768, cache_gib: 13.33, tokens: 2324244,
   flags: {kv_cache_dtype: fp8, enable_prefix_caching: true}}
- {model: GLM-5.1 FP8, quantization: fp8, gpu: h200, vllm: "0.20", length: 202752, weights_gib: 89.39, cache_gib: 34.86,
   tokens: 373696, flags: {tensor_parallel_size: 8, enforce_eager: true}}  # the default share is assumed
- {model: DeepSeek-V3.2, quantization: fp8, gpu: h200, vllm: "0.19", length: 16384, weights_gib: 80.78, cache_gib: 30.52,
   tokens: 418304, flags: {tensor_parallel_size: 8, gpu_memory_utilization: 0.85, max_num_batched_tokens: 32768,
   max_num_seqs: 256}, too_low: true}  # logged by 0.16, with other expert kernels
- {model: DeepSeek-V4-Flash, quantization: fp8, gpu: h100, vllm: "0.31", length: 262144, weights_gib: 19.79,
   cache_gib: 47.43, tokens: 1728531,
   flags: {tensor_parallel_size: 8, enable_expert_parallel: true, gpu_memory_utilization: 0.9, max_num_seqs: 64}}
# On AMD GPUs, in a version that the excerpt does not name.
- {model: Kimi-K3, quantization: mxfp4, vllm: "0.27", length: 1048576, weights_gib: 192.56, flags: {tensor_parallel_size: 8}}
