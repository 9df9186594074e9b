"""A one-token request of the gateway's own, which any replica that works will serve."""

import msgspec

from gateway.fleet.backend import Backend
from gateway.fleet.probe import Prober, ProbeResult

# The least work that each kind of model accepts. A route that the model lacks answers 4xx.
TRIALS: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "ping", "max_tokens": 1},
    "/v1/embeddings": {"input": "ping"},
    "/v1/rerank": {"query": "ping", "documents": ["ping"]},
}


async def trial(backend: Backend, model: str, prober: Prober, timeout: float) -> ProbeResult:
    for path, body in TRIALS.items():
        answer = await prober.ask(backend, path, timeout, msgspec.json.encode({"model": model, **body}))
        if answer.failed or answer.status in (200, 429):
            break
    return answer
