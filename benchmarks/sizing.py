"""The error of `weir size` against logged vLLM start-ups: python -m benchmarks.sizing [STARTUPS.csv]"""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import click
import yaml

from loadtest.sizing.estimate import MemoryEstimate, estimate, read_model
from loadtest.sizing.gpus import GIB, parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.versions import parse_version

SHAPES = Path(__file__).with_name("sizing_shapes.yaml")
PUBLISHED = Path(__file__).with_name("sizing_startups.yaml")
DIMS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# The overhead's constants were read from these models' rows.
CALIBRATION = ("qwen2.5-7b", "gemma-2-")


@cache
def _shapes() -> dict[str, dict[str, Any]]:
    return dict(yaml.safe_load(SHAPES.read_text()))


def config_of(model: str) -> dict[str, Any]:
    shape = next(shape for key, shape in _shapes().items() if key in model.lower())
    return shape | dict(zip(DIMS, shape["dims"], strict=True))


def published() -> list[dict[str, Any]]:
    return list(yaml.safe_load(PUBLISHED.read_text()))


def errors_of(log: dict[str, Any], *, restart: bool = False) -> dict[str, float]:
    """In the weights, in the tokens that the logged cache size holds, and in the tokens from the GPU's size alone."""
    model = read_model(config_of(log["model"]), log.get("quantization"))
    flags = Flags(log["length"], vllm_version=parse_version(log["vllm"]), **log.get("flags", {}))
    flags = replace(flags, restart=flags.restart or restart)
    gpu = parse_gpu(log.get("gpu", "h200"))
    found, errors = estimate(model, gpu, flags), {}
    tokens = log.get("tokens") or log.get("concurrency", 0) * log["length"]
    if "weights_gib" in log:
        errors["weights"] = found.weights / GIB / log["weights_gib"] - 1
    if "cache_gib" in log:
        errors["layout"] = replace(found, cache=log["cache_gib"] * GIB).kv_cache_tokens / tokens - 1
    if "gpu" in log and tokens:
        errors["tokens"] = found.kv_cache_tokens / tokens - 1
    return errors


def predict(row: dict[str, str]) -> MemoryEstimate:
    # The log's compressed-tensors checkpoints all have 8-bit weights.
    quantization = {"None": None, "compressed-tensors": "fp8"}.get(row["quantization"], row["quantization"])
    flags = Flags(
        max_model_len=int(row["max_model_len"]),
        tensor_parallel_size=int(row["tp"]),
        pipeline_parallel_size=int(row["pp"]),
        gpu_memory_utilization=float(row["gpu_memory_utilization"]),
        dtype=row["dtype"].removeprefix("torch."),
        kv_cache_dtype=row["kv_cache_dtype"],
        vllm_version=(0, 19),
    )
    return estimate(read_model(config_of(row["model"]), quantization), parse_gpu(row["gpu"]), flags)


@click.command(help=__doc__)
@click.argument("startups", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(startups: Path | None) -> None:
    if startups:
        _planner(startups)
        return
    print(f"{'model':<38}{'gpu':<14}{'vLLM':<6}{'weights':>9}{'layout':>9}{'tokens':>9}")
    for log in published():
        errors = errors_of(log)
        cells = (f"{errors[name]:+.1%}" if name in errors else "" for name in ("weights", "layout", "tokens"))
        print(f"{log['model']:<38}{log.get('gpu', ''):<14}{log['vllm']:<6}{''.join(f'{cell:>9}' for cell in cells)}")
        if log["model"].endswith("or not"):
            print(f"{'  as a restart':<76}{errors_of(log, restart=True)['tokens']:>+9.1%}")


def _planner(startups: Path) -> None:
    with startups.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
    errors: dict[str, list[float]] = {"calibration": [], "held out": []}
    print(f"{'model':<62}{'tp':>3}{'pp':>3}{'weights':>9}{'KV tokens':>11}{'error':>8}")
    for row in rows:
        found = predict(row)
        error = found.kv_cache_tokens / int(row["kv_cache_tokens"]) - 1
        weights_error = found.weights / GIB / float(row["weight_memory_gib"]) - 1
        calibration = any(name in row["model"].lower() for name in CALIBRATION)
        errors["calibration" if calibration else "held out"].append(abs(error))
        print(
            f"{row['model']:<62}{row['tp']:>3}{row['pp']:>3}{weights_error:>+9.1%}"
            f"{int(row['kv_cache_tokens']):>11,}{error:>+8.1%}"
        )
    for name, values in errors.items():
        if values:
            within = sum(value <= 0.05 for value in values)
            print(
                f"{name}: {len(values)} rows, median {median(values):.1%}, worst {max(values):.1%}, {within} within 5%"
            )


if __name__ == "__main__":
    main()
