"""How many bits a weight takes: from the checkpoint's `quantization_config`, else from `--quantization`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import accumulate, chain, repeat
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from gateway.core.errors import InputError
from loadtest.sizing.shape import config_error, text_config


@dataclass(frozen=True)
class Precision:
    """The format of a quantised model's linear layers. Embeddings and a vision tower are never quantised."""

    name: str
    bits: float  # with the scales
    skipped: tuple[str, ...] = ()
    fp8_cache: bool = False  # the checkpoint asks for one, and `--kv-cache-dtype auto` obeys
    # A checkpoint of several formats gives each by the module's path from its layer's number on, or by a pattern.
    listed: dict[str, "Precision"] = field(default_factory=dict, compare=False)
    targeted: tuple[tuple[str, "Precision"], ...] = ()
    covers_others: bool = True
    _found: dict[tuple[int, str], "Precision | None"] = field(default_factory=dict, init=False, compare=False)

    def of(self, layer: int, module: str) -> "Precision | None":
        """The format of one module; None if it is not quantised."""
        if (layer, module) not in self._found:  # there may be thousands of patterns
            self._found[layer, module] = self._find(f"{layer}.{module}")
        return self._found[layer, module]

    def _find(self, tail: str) -> "Precision | None":
        for parent in accumulate(tail.split("."), "{}.{}".format):
            if parent in self.listed:
                return self.listed[parent]
        paths = [f"{root}.layers.{tail}" for root in _ROOTS]
        for pattern, stored in chain(zip(self.skipped, repeat(None)), self.targeted):
            if any(_matches(pattern, path) for path in paths):
                return stored
        return self if self.covers_others else None


_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")
FP8 = Precision("fp8", 8)
MXFP4 = Precision("mxfp4", 4 + 8 / 32)
NVFP4 = Precision("nvfp4", 4 + 8 / 16)
INT4 = Precision("int4", 4 + 16 / 128)
NF4 = Precision("nf4", 4 + 32 / 64)
_NAMED = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "fp8_pb_wo", "fp8_per_channel_per_token"), FP8),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), NVFP4),
    "mxfp8": Precision("mxfp8", 8 + 8 / 32),
    "mxfp4": MXFP4,
}

# vLLM's values for --quantization, and plain `int4` for any such checkpoint.
BY_FLAG = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt"), FP8),
    **dict.fromkeys(("int4", "awq", "awq_marlin", "gptq", "gptq_marlin"), INT4),
    "mxfp4": MXFP4,
    "modelopt_fp4": NVFP4,
    "bitsandbytes": NF4,
}
QUANTISED_WHILE_LOADING = ("fp8", "bitsandbytes")


class _Weights(BaseModel):
    num_bits: int = Field(gt=0, le=16)
    type: str = "int"
    group_size: int | None = None


class _Group(BaseModel):
    weights: _Weights
    targets: list[str] = []


class _Listed(BaseModel):
    quant_algo: str


class _Stated(BaseModel):
    quant_method: str = ""
    quant_algo: str = ""
    bits: int = Field(4, gt=0, le=16)
    group_size: int = 128
    load_in_8bit: bool = False
    config_groups: dict[str, _Group] = {}
    quantized_layers: dict[str, _Listed] = {}
    kv_cache: Any = Field(None, validation_alias=AliasChoices("kv_cache_scheme", "kv_cache_quant_algo"))
    skipped: list[str] = Field(
        [], validation_alias=AliasChoices("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    )


def read_precision(config: dict[str, Any], flag: str | None) -> Precision | None:
    """None for a model that is not quantised."""
    section = config.get("quantization_config") or text_config(config).get("quantization_config")
    if not section:
        if flag and flag not in BY_FLAG:
            raise InputError(f"--quantization {flag} takes its format from the checkpoint; size that checkpoint")
        return BY_FLAG[flag] if flag else None
    if not isinstance(section, dict):
        raise InputError("the model's config cannot be sized: quantization_config must be an object")
    try:
        stated = _Stated.model_validate({key: value for key, value in section.items() if value is not None})
    except ValidationError as error:
        raise config_error(error) from error
    precision = _format(stated)
    if flag in BY_FLAG and flag != stated.quant_method and BY_FLAG[flag].name != precision.name:
        raise InputError(f"the checkpoint is already {precision.name}, so --quantization {flag} cannot apply")
    fp8_cache = stated.kv_cache == "FP8" or (isinstance(stated.kv_cache, dict) and stated.kv_cache.get("num_bits") == 8)
    # Where each module's format is listed, the exemptions speak of that list alone.
    skipped = () if stated.quantized_layers else tuple(stated.skipped)
    return replace(precision, skipped=skipped, fp8_cache=fp8_cache)


def _format(stated: _Stated) -> Precision:
    method = (stated.quant_algo or stated.quant_method).lower()
    if method in _NAMED:
        return _NAMED[method]
    if method == "mixed_precision" and stated.quantized_layers:
        return _by_module(stated)
    if method in ("awq", "gptq", "auto-round"):
        return _grouped(_Weights(num_bits=stated.bits, group_size=stated.group_size))
    if method == "bitsandbytes":
        return Precision("int8", 8) if stated.load_in_8bit else NF4
    if method == "compressed-tensors" and stated.config_groups:
        return _by_target(list(stated.config_groups.values()))
    raise _unsupported(method or "no named method")


def _unsupported(method: str) -> InputError:
    return InputError(
        f"the checkpoint is quantised with {method}, which is not supported; "
        "size the unquantised model with --quantization"
    )


def _by_module(stated: _Stated) -> Precision:
    listed = {}
    for path, entry in stated.quantized_layers.items():
        if entry.quant_algo.lower() not in _NAMED:
            raise _unsupported(entry.quant_algo)
        if not path.startswith("mtp.") and "vis" not in path:  # a draft model and a tower number their layers too
            listed[path.partition("layers.")[2] or path.rpartition(".")[2]] = _NAMED[entry.quant_algo.lower()]
    if stated.quant_method == "fp8":
        return replace(FP8, listed=listed)
    return replace(_narrowest(listed.values()), listed=listed, covers_others=False)


def _by_target(groups: list[_Group]) -> Precision:
    formats = [_grouped(group.weights) for group in groups]
    pairs = [(target, stored) for group, stored in zip(groups, formats, strict=True) for target in group.targets]
    others = next((stored for target, stored in pairs if target == "Linear"), None)
    classes = {target for target, _ in pairs if re.fullmatch(r"[A-Z]\w*", target)}
    if len(set(formats)) == 1 and (classes or not pairs):
        return formats[0]
    if not pairs or classes - {"Linear"}:
        raise InputError("the checkpoint mixes weight formats, and its config_groups do not give each by module")
    named = tuple(pair for pair in pairs if pair[0] != "Linear")
    return replace(others or _narrowest(formats), targeted=named, covers_others=others is not None)


def _narrowest(formats: Iterable[Precision]) -> Precision:
    """It gives its name to a checkpoint of several."""
    return min(formats, key=lambda stored: stored.bits, default=FP8)


def _grouped(weights: _Weights) -> Precision:
    if weights.type == "float":
        return FP8 if weights.num_bits == 8 else MXFP4 if weights.group_size == 32 else NVFP4
    scale_bits = 16 / weights.group_size if weights.group_size and weights.group_size > 0 else 0
    return Precision(f"int{weights.num_bits}", weights.num_bits + scale_bits)


def _matches(pattern: str, path: str) -> bool:
    """Checkpoints name skipped modules by regular expression, by glob, or by a run of whole path parts."""
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], path) is not None
        except re.error as error:
            raise InputError(f"quantization_config: {pattern!r} is not a regular expression: {error}") from error
    if "*" in pattern:
        return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")
    return f".{pattern}." in f".{path}."
