"""Stand-ins for vLLM's GPU worker. Neither has logprobs, structured output, embeddings or LoRA."""

import os
import re
import time

import torch
import torch.nn.functional as F
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


def _noop(self, *args, **kwargs):
    return None


class _Worker(WorkerBase):
    """Tracks each request's tokens and block table. Subclasses pick next tokens."""

    reset_encoder_cache = update_max_model_len = execute_dummy_batch = _noop
    sleep = wake_up = probe_forward = take_draft_token_ids = _noop
    get_kv_connector_handshake_metadata = initialize_from_config = _noop

    def init_device(self):
        self.device = torch.device("cpu")
        self.reqs = {}

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self):
        spec = kv.AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        return {"layers.0": kv.KVCacheLayerConfig(manager, spec)}

    def get_kv_cache_spec(self):  # what 0.26 asks instead
        size = self.cache_config.block_size
        return {"layers.0": kv.FullAttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)}

    def determine_available_memory(self):
        return 8 * int(os.environ.get("CPUSHIM_KV_TOKENS", "16384"))  # 8 bytes a token, as declared above

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, out):
        for rid in out.finished_req_ids:
            self.reqs.pop(rid, None)
        for new in out.scheduled_new_reqs:  # includes requests resumed after preemption
            self.reqs[new.req_id] = {
                "tokens": list(new.prefill_token_ids or new.prompt_token_ids),
                "prompt": len(new.prompt_token_ids),
                "blocks": list(new.block_ids[0]),
                "done": new.num_computed_tokens,
                "params": new.sampling_params,
            }
        cached = out.scheduled_cached_reqs
        for rid, blocks, done in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=False):
            self.reqs[rid]["done"] = done
            if rid in getattr(cached, "resumed_req_ids", ()):  # 0.26 lists them here, with all their blocks
                self.reqs[rid]["blocks"] = []
            if blocks:
                self.reqs[rid]["blocks"] += blocks[0]
        batch = [(self.reqs[rid], n) for rid, n in out.num_scheduled_tokens.items()]
        sampled = []
        for (req, n), token in zip(batch, self.step(batch) if batch else [], strict=False):
            if req["done"] + n < len(req["tokens"]):  # prefill not finished
                sampled.append([])
            else:
                req["tokens"].append(token)
                sampled.append([token])
        names = list(out.num_scheduled_tokens)
        indexed = "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__  # in 0.26
        index = {"req_id_to_index": {name: at for at, name in enumerate(names)}} if indexed else {}
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **index)


class ScriptWorker(_Worker):
    """No weights. Answers a prompt that holds `Say[[text]]` with that text, and counts to eight for any other."""

    def load_model(self, **_):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.base = float(os.environ.get("CPUSHIM_STEP_MS", "10")) / 1e3
        self.per_token = float(os.environ.get("CPUSHIM_TOKEN_MS", "0.05")) / 1e3

    def step(self, batch):
        time.sleep(self.base + self.per_token * sum(n for _, n in batch))
        return [self._next_token(request) for request, _ in batch]

    def _next_token(self, request):
        if "script" not in request:
            prompt_end = self.tokenizer.decode(request["tokens"][: request["prompt"]][-200:])
            asked = re.findall(r"Say\[\[(.*?)\]\]", prompt_end, re.DOTALL)
            text = asked[-1] + self.tokenizer.eos_token if asked else " one two three four five six seven eight"
            request["script"] = self.tokenizer.encode(text, add_special_tokens=False)
        return request["script"][(len(request["tokens"]) - request["prompt"]) % len(request["script"])]


class LlamaWorker(_Worker):
    """Plain-torch Llama forward pass over vLLM's block tables. Temperature is the only sampler."""

    def load_model(self, **_):
        from transformers import AutoModelForCausalLM

        self.lm = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32).eval()

    def initialize_from_config(self, config):
        c = self.lm.config
        slots = config.num_blocks * self.cache_config.block_size
        self.kv = torch.empty(c.num_hidden_layers, 2, slots, c.num_key_value_heads, c.head_dim)

    @torch.inference_mode()
    def step(self, batch):
        m, size, dim = self.lm.model, self.cache_config.block_size, self.lm.config.head_dim
        ids, pos, spans = [], [], []
        for r, n in batch:
            seen = torch.arange(r["done"] + n)
            slots = torch.tensor(r["blocks"])[seen // size] * size + seen % size
            spans.append((slice(len(ids), len(ids) + n), slots, seen[None] <= seen[-n:, None]))
            ids += r["tokens"][r["done"] : r["done"] + n]
            pos.append(seen[-n:])
        write = torch.cat([slots[-len(mask) :] for _, slots, mask in spans])
        x = m.embed_tokens(torch.tensor(ids))
        cos, sin = (t[0, :, None] for t in m.rotary_emb(x, torch.cat(pos)[None]))

        def rope(t):
            return t * cos + torch.cat((-t[..., dim // 2 :], t[..., : dim // 2]), -1) * sin

        for layer, (ks, vs) in zip(m.layers, self.kv, strict=False):
            a, h = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (p(h).view(len(ids), -1, dim) for p in (a.q_proj, a.k_proj, a.v_proj))
            q, ks[write], vs[write] = rope(q), rope(k), v
            parts = [
                F.scaled_dot_product_attention(
                    *(t.transpose(0, 1)[None] for t in (q[rows], ks[slots], vs[slots])), mask, enable_gqa=True
                )[0].transpose(0, 1)
                for rows, slots, mask in spans
            ]
            x = x + a.o_proj(torch.cat(parts).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = self.lm.lm_head(m.norm(x[[rows.stop - 1 for rows, _, _ in spans]]))
        temps = [r["params"].temperature for r, _ in batch]
        return [
            int(torch.multinomial((row / t).softmax(-1), 1) if t else row.argmax())
            for row, t in zip(logits, temps, strict=False)
        ]
