"""The error of `weir size` against logged vLLM start-ups: python -m benchmarks.sizing STARTUPS.csv"""

import csv
from pathlib import Path
from statistics import median
from typing import Any

import click
import yaml

from loadtest.sizing.estimate import MemoryEstimate, estimate, read_model
from loadtest.sizing.gpus import GIB, parse_gpu
from loadtest.sizing.launch import Flags

SHAPES = Path(__file__).with_name("sizing_shapes.yaml")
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


def predict(row: dict[str, str], shapes: dict[str, dict[str, Any]]) -> MemoryEstimate:
    shape = next(shape for key, shape in shapes.items() if key in row["model"].lower())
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
    config = shape | dict(zip(DIMS, shape["dims"], strict=True))
    return estimate(read_model(config, quantization), parse_gpu(row["gpu"]), flags)


@click.command(help=__doc__)
@click.argument("startups", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(startups: Path) -> None:
    shapes = yaml.safe_load(SHAPES.read_text())
    with startups.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
    errors: dict[str, list[float]] = {"calibration": [], "held out": []}
    print(f"{'model':<62}{'tp':>3}{'pp':>3}{'weights':>9}{'KV tokens':>11}{'error':>8}")
    for row in rows:
        found = predict(row, shapes)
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
