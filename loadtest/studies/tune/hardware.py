"""A model on some GPUs: which deployments exist, and what each is in the twin and to `vllm serve`."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from gateway.core.errors import InputError
from loadtest.sizing.estimate import MemoryEstimate, Model, estimate, smallest_fit
from loadtest.sizing.gpus import Gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.precision import FP8
from loadtest.sizing.roofline import estimate_profile
from loadtest.studies.tune.candidate import BATCHING, LOSSY, Candidate, as_arguments
from loadtest.twin.fleet import ReplicaSpec

TP_CHOICES = (1, 2, 4, 8)  # within one host
ALLOWANCES = ("fp8-cache", "fp8-weights")
DEFAULT_LIMITS = ((2048, 256), (8192, 1024), (16_384, 1024))  # tokens and sequences, by the GPU's size
USUAL_CONTEXT = 131_072
_QWEN = ("Qwen/Qwen3.5-27B", {"language_model_only": True, "enable_prefix_caching": True})
# The model that each built-in profile was measured on, and the flags that no profile records.
MEASURED_AS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-8b-h100": ("meta-llama/Llama-3.1-8B-Instruct", {}),
    "qwen-27b-h100": _QWEN,
    "qwen-27b-h100-slow-host": _QWEN,
}


class Hardware(ABC):
    model: str  # its name for `vllm serve`
    label: str
    gpus: int  # the most that a deployment may take
    builds: list[dict[str, Any]]  # each TP and precision that fits, as a candidate's fields; the plainest first

    @abstractmethod
    def replica(self, candidate: Candidate) -> ReplicaSpec | None:
        """None if it does not fit."""

    @abstractmethod
    def vllm_args(self, candidate: Candidate) -> list[str]: ...

    def shapes(self, like: Candidate, gpus: int) -> list[Candidate]:
        """Each build with as many replicas as these GPUs hold."""
        return [
            replace(like, **build, replicas=replicas)
            for build in self.builds
            if (replicas := gpus // build["tensor_parallel_size"])
        ]


class Profiled(Hardware):
    """Replicas of one profile, whose own settings stand for vLLM's defaults."""

    def __init__(self, fleet: Sequence[ReplicaSpec], model: str | None) -> None:
        if len(set(fleet)) > 1:
            raise InputError("all replicas get the same flags, so they must be of one kind; give one --sim")
        self._spec, profile = fleet[0], fleet[0].profile
        measured, flags = MEASURED_AS.get(profile.name, (profile.name, {}))
        self.model, self.label = model or measured, f"{len(fleet)} x {profile.name}"
        self.gpus, self.builds = len(fleet) * profile.gpus, [{"tensor_parallel_size": profile.gpus}]
        limits = {"max_num_batched_tokens": profile.max_num_batched_tokens, "max_num_seqs": profile.max_num_seqs}
        self._fixed: dict[str, Any] = {"tensor_parallel_size": profile.gpus} if profile.gpus > 1 else {}
        self._fixed |= {"max_model_len": profile.max_model_len} if profile.max_model_len != USUAL_CONTEXT else {}
        self._fixed |= flags | ({} if tuple(limits.values()) in DEFAULT_LIMITS else limits)
        self._fixed |= {} if profile.prefix_caching else {"enable_prefix_caching": False}
        for name in ("long_prefill_token_threshold", "kv_offloading_size", "max_num_queued_tokens"):
            self._fixed |= {name: value} if (value := getattr(profile, name)) else {}
        if window := profile.cache_aware_admission_window:
            self._fixed["cache_aware_admission_window"] = window
            self._fixed["cache_aware_admission_threshold"] = profile.cache_aware_admission_threshold

    def replica(self, candidate: Candidate) -> ReplicaSpec | None:
        profile = self._spec.profile
        seqs = candidate.max_num_seqs or profile.max_num_seqs
        if profile.state_tokens and seqs > profile.max_num_seqs:  # vLLM needs a state for each, or does not start
            return None
        graph_tokens = min(profile.graph_tokens, 2 * seqs) if candidate.max_num_seqs else None  # as vLLM captures them
        return self._spec.with_flags(**candidate.flags(BATCHING), graph_tokens=graph_tokens)

    def vllm_args(self, candidate: Candidate) -> list[str]:
        flags = self._fixed | candidate.flags(BATCHING)
        if (tokens := candidate.max_num_batched_tokens) and tokens < flags.get(
            "max_num_seqs", self._spec.profile.max_num_seqs
        ):
            flags["max_num_seqs"] = tokens  # vLLM refuses more
        return as_arguments(flags)


class Sized(Hardware):
    """A model's config on a kind of GPU, with a profile estimated for each launch."""

    def __init__(self, name: str, model: Model, gpu: Gpu, gpus: int, flags: Flags, allowed: Sequence[str]) -> None:
        self.model, self.label, self.gpus = name, f"{gpus} x {gpu.name}", gpus
        self._model, self._gpu, self._flags = model, gpu, flags
        cached_in_fp8 = flags.kv_cache_dtype.startswith("fp8") or (model.precision and model.precision.fp8_cache)
        weights = [None, "fp8"] if "fp8-weights" in allowed and not model.precision else [None]
        caches = [None, "fp8"] if "fp8-cache" in allowed and not cached_in_fp8 else [None]
        builds: list[dict[str, Any]] = [
            {"quantization": quantization, "kv_cache_dtype": cache, "tensor_parallel_size": tp}
            for quantization, cache, tp in product(weights, caches, TP_CHOICES)
            if tp <= gpus and model.shape.splits_over(tp)
        ]
        self.builds = [build for build in builds if self.replica(Candidate(policy="", replicas=1, **build))]
        if not self.builds:
            raise InputError(f"the model does not fit on {self.label}; {self._advice()}")

    def replica(self, candidate: Candidate) -> ReplicaSpec | None:
        model, launch = self._launch(candidate)
        if not launch.fits:
            return None
        spec = ReplicaSpec(estimate_profile(self.model, model, self._gpu, launch))
        return spec.with_flags(**candidate.flags(BATCHING[2:]))

    def vllm_args(self, candidate: Candidate) -> list[str]:
        flags = self._launch(candidate)[1].flags
        return shlex.split(flags.command("MODEL"))[3:] + as_arguments(candidate.flags(BATCHING[2:]))

    def _launch(self, candidate: Candidate) -> tuple[Model, MemoryEstimate]:
        model = replace(self._model, precision=FP8) if candidate.quantization else self._model
        flags = replace(self._flags, **candidate.flags(("tensor_parallel_size", *LOSSY, *BATCHING[:2])))
        launch = estimate(model, self._gpu, flags)
        if launch.fits:
            # vLLM refuses more sequences than a step has tokens, or than the cache has blocks for recurrent states.
            profile = estimate_profile(self.model, model, self._gpu, launch)
            most = min(profile.max_num_batched_tokens, launch.blocks // 2 if profile.state_tokens else 1 << 30)
            if profile.max_num_seqs > most:
                launch = estimate(model, self._gpu, replace(flags, max_num_seqs=max(most, 1)))
        return model, launch

    def _advice(self) -> str:
        largest = max(tp for tp in TP_CHOICES if tp <= self.gpus and self._model.shape.splits_over(tp))
        longest = estimate(self._model, self._gpu, replace(self._flags, tensor_parallel_size=largest)).longest_context
        fitting = smallest_fit(self._model, self._gpu, self._flags)
        ways = [f"--max-model-len {longest} or less"] * bool(longest)
        ways += [f"--gpus {fitting.flags.gpus}"] if fitting and fitting.flags.gpus in TP_CHOICES else []
        return f"try {' or '.join(ways or ['a larger GPU or quantised weights'])}"
