# The geometry of the models in the start-up logs, keyed by a part of their names; the first match counts.
# Several are gated on the hub, so these are written out, not copied. The logs' weight sizes check them.
# dims: layers, hidden size, MLP size, attention heads, KV heads, vocabulary
codellama-7b: {model_type: llama, dims: [32, 4096, 11008, 32, 32, 32016]}
llama-3.1-8b: {model_type: llama, dims: [32, 4096, 14336, 32, 8, 128256]}
llama-3.3-70b: {model_type: llama, dims: [80, 8192, 28672, 64, 8, 128256]}
llama-4-scout:
  {model_type: llama4, dims: [48, 5120, 8192, 40, 8, 202048], intermediate_size_mlp: 16384, attention_chunk_size: 8192,
   num_local_experts: 16, num_experts_per_tok: 1, max_position_embeddings: 10485760,
   vision_config: {depth: 34, hidden_size: 1408, intermediate_size: 5632}}
deepseek-v2-lite: &latent
  {model_type: deepseek_v2, dims: [27, 2048, 10944, 16, 16, 102400], kv_lora_rank: 512, qk_nope_head_dim: 128,
   qk_rope_head_dim: 64, v_head_dim: 128, n_routed_experts: 64, n_shared_experts: 2, num_experts_per_tok: 6,
   moe_intermediate_size: 1408, first_k_dense_replace: 1}
kimi-vl-a3b:
  <<: *latent
  dims: [27, 2048, 11264, 16, 16, 163840]
  vision_config: &siglip {depth: 27, hidden_size: 1152, intermediate_size: 4304}
kimi-dev-72b: {model_type: qwen2, dims: [80, 8192, 29568, 64, 8, 152064]}
gemma-7b: {model_type: gemma, dims: [28, 3072, 24576, 16, 16, 256000]}
gemma-2-2b: {model_type: gemma2, dims: [26, 2304, 9216, 8, 4, 256000], sliding_window: 4096}
gemma-2-9b: {model_type: gemma2, dims: [42, 3584, 14336, 16, 8, 256000], sliding_window: 4096}
gemma-2-27b: {model_type: gemma2, dims: [46, 4608, 36864, 32, 16, 256000], sliding_window: 4096, head_dim: 128}
gemma-3-4b: {model_type: gemma3, dims: [34, 2560, 10240, 8, 4, 262208], sliding_window: 1024, vision_config: *siglip}
gemma-3-12b: {model_type: gemma3, dims: [48, 3840, 15360, 16, 8, 262208], sliding_window: 1024, vision_config: *siglip}
gemma-3-27b:
  {model_type: gemma3, dims: [62, 5376, 21504, 32, 16, 262208], sliding_window: 1024, head_dim: 128,
   vision_config: *siglip}
granite-3.1-2b: &granite {model_type: granite, dims: [40, 2048, 8192, 32, 8, 49155], tie_word_embeddings: true}
granite-vision: {<<: *granite, vision_config: *siglip}
granite-3: {<<: *granite, dims: [40, 4096, 12800, 32, 8, 49155]}
phi-2: {model_type: phi, dims: [32, 2560, 10240, 32, 32, 51200]}
phi-4: {model_type: phi3, dims: [40, 5120, 17920, 40, 10, 100352]}
mistral-small:
  {model_type: mistral, dims: [40, 5120, 32768, 32, 8, 131072], head_dim: 128,
   vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096}}
mixtral-8x7b: {model_type: mixtral, dims: [32, 4096, 14336, 32, 8, 32000], num_local_experts: 8, num_experts_per_tok: 2}
gpt-oss-20b:
  {model_type: gpt_oss, dims: [24, 2880, 2880, 64, 8, 201088], head_dim: 64, sliding_window: 128, num_local_experts: 32,
   num_experts_per_tok: 4}
qwen1.5-moe:
  {model_type: qwen2_moe, dims: [24, 2048, 5632, 16, 16, 151936], num_experts: 60, num_experts_per_tok: 4,
   moe_intermediate_size: 1408, shared_expert_intermediate_size: 5632}
qwen2.5-7b: {model_type: qwen2, dims: [28, 3584, 18944, 28, 4, 152064]}
qwen2.5-72b: {model_type: qwen2, dims: [80, 8192, 29568, 64, 8, 152064]}
qwen3-8b: {model_type: qwen3, dims: [36, 4096, 12288, 32, 8, 151936]}
qwen3-30b-a3b:
  {model_type: qwen3_moe, dims: [48, 2048, 6144, 32, 4, 151936], head_dim: 128, num_experts: 128,
   num_experts_per_tok: 8, moe_intermediate_size: 768}
qwen3.5-4b:
  {model_type: qwen3_5, dims: [32, 2560, 9216, 16, 4, 248320], head_dim: 256, tie_word_embeddings: true,
   linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128, linear_num_key_heads: 16,
   linear_num_value_heads: 32, mamba_ssm_dtype: float32, max_position_embeddings: 262144,
   vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096}}
gemma-4-31b: &gemma4
  {model_type: gemma4, dims: [60, 5376, 21504, 32, 16, 262144], sliding_window: 1024, attention_k_eq_v: true,
   num_global_key_value_heads: 4, max_position_embeddings: 262144, vision_config: *siglip}
gemma-4-26b:
  {<<: *gemma4, dims: [30, 2816, 2112, 16, 8, 262144], num_global_key_value_heads: 2, enable_moe_block: true,
   num_experts: 128, top_k_experts: 8, moe_intermediate_size: 704}
nemotron-cascade-2-30b:
  {model_type: nemotron_h, dims: [52, 2688, 1856, 32, 2, 131072], head_dim: 128, mamba_num_heads: 64, mamba_head_dim: 64,
   ssm_state_size: 128, n_routed_experts: 128, num_experts_per_tok: 6, moe_shared_expert_intermediate_size: 3712,
   hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME}
granite-4.0-h-1b:
  {model_type: granitemoehybrid, dims: [40, 1536, 4096, 12, 4, 100352], tie_word_embeddings: true, mamba_n_heads: 48,
   mamba_d_state: 128, shared_intermediate_size: 4096,
   layer_types: [&m mamba, *m, *m, *m, *m, attention, *m, *m, *m, *m, *m, *m, *m, *m, *m, attention, *m, *m, *m, *m,
                 *m, *m, *m, *m, *m, attention, *m, *m, *m, *m, *m, *m, *m, *m, *m, attention, *m, *m, *m, *m]}
lfm2.5-1.2b: {model_type: lfm2, dims: [16, 2048, 12288, 32, 8, 65536], full_attn_idxs: [2, 5, 8, 10, 12, 14]}
glm-5.1: &glm5
  {model_type: glm_moe_dsa, dims: [78, 6144, 12288, 64, 64, 154880], kv_lora_rank: 512, q_lora_rank: 2048,
   qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256, index_head_dim: 128, index_n_heads: 32, index_topk: 2048,
   n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048,
   first_k_dense_replace: 3, max_position_embeddings: 202752}
deepseek-v3.2:
  {<<: *glm5, model_type: deepseek_v32, dims: [61, 7168, 18432, 128, 128, 129280], q_lora_rank: 1536, qk_nope_head_dim: 128,
   v_head_dim: 128, index_n_heads: 64, max_position_embeddings: 163840}
deepseek-v4-flash:
  {model_type: deepseek_v4, dims: [43, 4096, 2048, 64, 1, 129280], head_dim: 512, qk_rope_head_dim: 64, q_lora_rank: 1024,
   o_lora_rank: 1024, o_groups: 8, index_head_dim: 128, index_n_heads: 64, index_topk: 512, sliding_window: 128,
   n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 6, max_position_embeddings: 1048576,
   compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                     4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]}
kimi-k3:
  {model_type: kimi_k3, dims: [93, 7168, 33792, 96, 96, 163840], kv_lora_rank: 512, q_lora_rank: 1536,
   qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, mla_use_output_gate: true, num_experts: 896,
   num_shared_experts: 2, num_experts_per_token: 16, moe_intermediate_size: 3072, routed_expert_hidden_size: 3584,
   first_k_dense_replace: 1, vision_config: {depth: 27, hidden_size: 1024, intermediate_size: 4096},
   linear_attn_config: {num_heads: 96, head_dim: 128, short_conv_kernel_size: 4, use_full_rank_gate: true,
     full_attn_layers: [4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92, 93]}}
