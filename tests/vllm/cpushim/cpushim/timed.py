"""A worker that takes as long as a profile's GPU would, under vLLM's asynchronous scheduling.

CPUSHIM_PROFILE names the profile, and CPUSHIM_SPEED divides its times. weir's source must be on PYTHONPATH.
"""

import os
import time

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from cpushim.worker import _Worker
from loadtest.twin.profile import load_profile

TOKEN = 582  # " one"


def _sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0.0))


class _Step(AsyncModelRunnerOutput):
    def __init__(self, output, done):
        self.output, self.done = output, done

    def get_output(self):
        _sleep_until(self.done)
        return self.output

    def get_kv_connector_output(self):
        return None


class TimedWorker(_Worker):
    def load_model(self, **_):
        self.profile = load_profile(os.environ["CPUSHIM_PROFILE"])
        self.speed = float(os.environ.get("CPUSHIM_SPEED", "1"))
        self.gpu_free = 0.0

    def execute_model(self, out):
        now, cached = time.monotonic(), out.scheduled_cached_reqs
        for name in out.finished_req_ids:
            self.reqs.pop(name, None)
        self.reqs |= {new.req_id: len(new.prefill_token_ids) for new in out.scheduled_new_reqs}
        done = {new.req_id: new.num_computed_tokens for new in out.scheduled_new_reqs}
        done |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
        counts = out.num_scheduled_tokens
        sampled = [[TOKEN] if done[name] + count >= self.reqs[name] else [] for name, count in counts.items()]
        output = ModelRunnerOutput(req_ids=list(counts), sampled_token_ids=sampled)
        if not counts:
            return output
        chunks = [(done[name], count) for name, count in counts.items() if done[name] < self.reqs[name]]
        contexts = [done[name] for name in counts if done[name] >= self.reqs[name]]
        prefill, pairs = sum(count for _, count in chunks), sum(count * (at + count / 2) for at, count in chunks)
        context = sum(contexts) + max(contexts) - sum(contexts) // len(contexts) if contexts else 0
        costs, start = self.profile.costs, max(self.gpu_free, now)
        seconds = costs.step_s(prefill, len(contexts), context, pairs) / self.speed
        launched = now
        if prefill:
            graphed = prefill + len(contexts) <= self.profile.graph_tokens
            host_ms = costs.graph_launch_ms if graphed else costs.launch_ms
            host_s = (host_ms + costs.mixed_launch_ms * bool(contexts)) * 1e-3 / self.speed
            launched = max(now + host_s, start + costs.launch_share * seconds)
        self.gpu_free = max(start + seconds, launched)
        _sleep_until(launched)
        self.pending = _Step(output, self.gpu_free)
        return None

    def sample_tokens(self, grammar_output):
        return self.pending
