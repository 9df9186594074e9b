"""What each `reason` of a record means."""

from gateway.diagnosis.causes import Cause

# Under the cause that they prove. Those under None say only that the fleet was busy, or nothing about it.
_GROUPS: dict[Cause | None, dict[str, str]] = {
    None: {
        "no_slack": "no replica could start it in time without making others miss",
        "queue_slow": "the queue moved too slowly for it to start in time",
        "queue_full": "the gateway's queue was full",
        "queue_timeout": "it waited at the gateway for as long as is allowed",
        "slo_unreachable": "it could not meet its limit, and the fleet had no time to spare for late ones",
        "kv_full": "no replica had room in its KV cache in time",
        "replica_overloaded": "the replica turned it away as too busy",
        "provider_busy": "the external pool was full, rate-limited or failing",
        "timeout": "the load tester's time limit ran out",
        "gave_up": "the simulation stopped early, since too many had missed",
        "client_left": "the caller hung up",
        "slow_client": "the caller stopped reading",
        "response_cancelled": "the caller cancelled the background response",
        "interrupted": "the run was stopped",
    },
    "gateway": {
        "queue_bytes": "the waiting requests reached max_queued_bytes",
        "held_bytes": "the request bodies in the gateway reached max_held_bytes",
        "pipeline_full": "too many requests were waiting on one connection",
        "draining": "the gateway was shutting down",
        "helper_failed": "the process that reads large bodies for the gateway failed",
        "out_of_sockets": "the sender ran out of sockets; raise `ulimit -n`",
    },
    "failures": {
        "no_replica": "no healthy replica served the model",
        "connect_failed": "the server could not be reached",
        "connection_lost": "the connection broke before the answer",
        "stale_connection": "the server had closed an idle connection",
        "stream_cut": "the answer broke off",
        "stream_stalled": "the replica went silent in the middle of the answer",
        "bad_response": "the server's answer was not valid HTTP",
        "error_event": "the stream ended with an error",
        "no_output": "the answer had no output",
        "replica_error": "the replica answered with a server error",
        "replica_dead": "the replica went down",
        "replica_frozen": "the replica stopped making progress",
        "replica_key": "the replica rejected the gateway's key",
        "model_gone": "the replica no longer serves the model",
        "response_lost": "the replica lost the background response",
        "unsupported": "the replica does not offer this API",
    },
    "tenant_limit": {
        "request_rate_limit": "the tenant was over its requests_per_minute",
        "token_rate_limit": "the tenant was over its tokens_per_minute",
        "tenant_inflight": "the tenant was at its max_inflight",
        "token_budget": "the tenant had spent its tokens for the day or month",
    },
    "bad_requests": {
        "missing_api_key": "it had no API key",
        "invalid_api_key": "its API key is not valid",
        "model_not_allowed": "its key may not use that model",
        "model_not_found": "it named a model that does not exist",
        "no_pool": "the model has only external pools, and it may use none",
        "context_length": "it is longer than the model's context",
        "replica_rejected": "the replica rejected it as invalid",
        "response_not_found": "no replica holds the response that it named",
        "item_not_found": "it referred to a stored item by id",
        "engine_control": "it set a field that only the gateway may set",
        "request_timeout": "the caller was too slow to send it",
        "bad_model": "it named no model",
        "bad_json": "its body is not a JSON object",
        "bad_form": "its body is not a valid form",
        "bad_http": "it is not valid HTTP",
        "unknown_path": "its path does not exist; a base URL may lack /v1",
        "bad_method": "the route does not take that method",
        "bad_encoding": "its body is compressed",
        "bad_invocation": "its body fits no API of /invocations",
        "body_too_large": "its body is over max_body_bytes",
        "headers_too_large": "its headers are over max_header_bytes",
        "json_too_deep": "its JSON is nested deeper than max_json_depth",
        "json_too_large": "its JSON has too many values",
    },
}
MEANINGS = {code: text for group in _GROUPS.values() for code, text in group.items()}
_CAUSES = {code: cause for cause, group in _GROUPS.items() for code in group}
_VERDICTS = {  # what stands in for a reason: the limit that was broken, or the outcome
    "ttft": "its first token came too late",
    "tpot": "its tokens came too slowly",
    "e2e": "its whole answer took too long",
    "refused": "the server turned it away",
    "failed": "it got no whole answer",
    "cancelled": "the caller left before the end",
    "invalid": "it was rejected as the caller's error",
}


def meaning(code: str) -> str:
    """A clause about one request. `code` is a reason, an outcome or a limit, and may be another server's own."""
    if code.startswith("http_") and code[5:].isdigit():
        return f"the server answered with status {code[5:]}"
    return MEANINGS.get(code) or _VERDICTS.get(code) or "the server's own code, which weir does not know"


def explained(code: str) -> str:
    return f"{code} ({meaning(code)})"


def cause_of(code: str, outcome: str) -> Cause | None:
    """The cause that a request's end proves by itself."""
    return _CAUSES.get(code, "failures" if outcome == "failed" else None)
