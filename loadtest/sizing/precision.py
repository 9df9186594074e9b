"""How many bits a weight takes: from the checkpoint's `quantization_config`, else from `--quantization`."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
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

    def covers(self, layer: int, module: str) -> bool:
        paths = [f"{root}.layers.{layer}.{module}" for root in _ROOTS]
        return not any(_matches(pattern, path) for pattern in self.skipped for path in paths)


_ROOTS = ("model", "model.language_model", "language_model.model")
FP8 = Precision("fp8", 8)
MXFP4 = Precision("mxfp4", 4 + 8 / 32)
NVFP4 = Precision("nvfp4", 4 + 8 / 16)
INT4 = Precision("int4", 4 + 16 / 128)
NF4 = Precision("nf4", 4 + 32 / 64)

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


class _Stated(BaseModel):
    quant_method: str = ""
    quant_algo: str = ""
    bits: int = Field(4, gt=0, le=16)
    group_size: int = 128
    load_in_8bit: bool = False
    config_groups: dict[str, _Group] = {}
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
    return replace(precision, skipped=tuple(stated.skipped), fp8_cache=fp8_cache)


def _format(stated: _Stated) -> Precision:
    method = (stated.quant_algo or stated.quant_method).lower()
    named = {"fp8": FP8, "fbgemm_fp8": FP8, "mxfp4": MXFP4, "nvfp4": NVFP4}
    if method in named:
        return named[method]
    if method in ("awq", "gptq", "auto-round"):
        return _grouped(_Weights(num_bits=stated.bits, group_size=stated.group_size))
    if method == "bitsandbytes":
        return Precision("int8", 8) if stated.load_in_8bit else NF4
    formats = {_grouped(group.weights) for group in stated.config_groups.values()}
    if method == "compressed-tensors" and len(formats) == 1:
        return formats.pop()
    kind = (
        "mixes weight formats, which" if len(formats) > 1 else f"is quantised with {method or 'no named method'}, which"
    )
    raise InputError(f"the checkpoint {kind} is not supported; size the unquantised model with --quantization")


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
