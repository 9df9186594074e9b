"""Run the official vLLM wheel with no GPU, through its platform-plugin hook.

vLLM's HTTP server, tokenizer, scheduler, KV block manager and metrics run
unmodified. Only the worker (forward pass and sampling) is replaced.
"""

import os


def register():
    return "cpushim.platform.ShimPlatform" if os.environ.get("CPUSHIM") else None
