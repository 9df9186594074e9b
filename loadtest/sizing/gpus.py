"""The GPUs known by name, and how a user describes another."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from gateway.core.errors import InputError

GIB = 1 << 30
PCIE_4, PCIE_5 = 32, 64  # GB/s each way, on 16 lanes
EXAMPLE = "48GiB,bandwidth=960,tflops=364"


@dataclass(frozen=True)
class Speeds:
    """The data sheet's figures, with arithmetic dense and accumulated in FP32, and how much of them kernels reach."""

    bandwidth: float  # GB/s
    tflops: float  # in 16 bits
    fp8: float = 0  # TFLOPS; 0 if it has no such arithmetic
    fp4: float = 0
    link: float = PCIE_4  # GB/s each way, to all its peers together
    read_share: float = 0.85  # of the bandwidth, in a product with a few rows
    matmul_share: float = 0.8  # of the 16-bit arithmetic, in a large one. Power limits it
    fabric: Literal["switch", "mesh"] = "switch"  # a mesh gives each of seven peers its own part of the link


# Memory is what CUDA reports as the device's total, in GiB: vLLM takes its share of this, not of the figure on the box.
# The shares are from published timings of matrix products; docs/twin.md says which are assumed.
GPUS = {
    "a10g": (22.06, Speeds(600, 70)),
    "a100": (79.25, Speeds(2039, 312, link=300, read_share=0.75, matmul_share=0.88)),
    "a100-40gb": (39.49, Speeds(1555, 312, link=300, matmul_share=0.79)),
    "l4": (22.04, Speeds(300, 121, 242, matmul_share=0.61)),
    "l40s": (44.4, Speeds(864, 362, 733, read_share=0.76, matmul_share=0.61)),
    "h20": (95.0, Speeds(4000, 148, 296, link=450, matmul_share=0.96)),
    "h100": (79.19, Speeds(3350, 989, 1979, link=450, read_share=0.87)),
    "h200": (139.8, Speeds(4800, 989, 1979, link=450, read_share=0.88, matmul_share=0.79)),
    "b200": (178.35, Speeds(8000, 2250, 4500, 9000, link=900, read_share=0.8, matmul_share=0.69)),
    "b300": (267.7, Speeds(8000, 2250, 4500, 14_000, link=900, read_share=0.8, matmul_share=0.77)),
    "rtx-4090": (23.52, Speeds(1008, 165, 330, matmul_share=1)),
    "rtx-5090": (31.36, Speeds(1792, 210, 419, 1676, link=PCIE_5, matmul_share=1.1)),  # it runs above its rated clock
    "rtx-pro-6000": (94.97, Speeds(1597, 468, 936, 1871, link=PCIE_5, read_share=0.91, matmul_share=0.86)),  # Server
    "mi300x": (191.98, Speeds(5300, 1307, 2615, link=448, matmul_share=0.51, fabric="mesh")),
}
_STATED = ("bandwidth", "tflops", "fp8", "fp4", "link")
_NUMBER = r"\d{1,7}(?:\.\d{1,6})?"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # bytes
    speeds: Speeds | None = None


def parse_gpu(text: str) -> Gpu:
    """A name or a memory size, then any speeds, as in `48GiB,bandwidth=960,tflops=364` or `a100,link=32`."""
    name, *pairs = (part.strip() for part in text.lower().split(","))
    name = {"a100-80gb": "a100", "h100-80gb": "h100"}.get(name, name)
    stated: dict[str, Any] = dict(_speed(pair, text) for pair in pairs)
    if name in GPUS:
        gib, speeds = GPUS[name]
        return Gpu(name, gib * GIB, replace(speeds, **stated))
    # A GPU's "GB" is binary: an 80 GB H100 has 79.6 GiB.
    figure = re.fullmatch(rf"({_NUMBER}) ?(?:([gm])(?:i?b?))?", name)
    if not figure or not float(figure[1]):
        raise InputError(
            f"--gpu {text}: give one of {', '.join(GPUS)}, or the memory of one GPU, such as 48GiB or {EXAMPLE}"
        )
    if stated and not {"bandwidth", "tflops"} <= stated.keys():
        raise InputError(f"--gpu {text}: give both bandwidth (GB/s) and tflops (dense, 16-bit), as in {EXAMPLE}")
    memory = float(figure[1]) * (GIB / 1024 if figure[2] == "m" else GIB)
    return Gpu(f"{memory / GIB:.4g} GiB GPU", memory, Speeds(**stated) if stated else None)


def _speed(pair: str, text: str) -> tuple[str, float]:
    key, _, value = (part.strip() for part in pair.partition("="))
    if key not in _STATED:
        raise InputError(f"--gpu {text}: {key!r} is none of {', '.join(_STATED)}")
    least, unit = (10 if key == "bandwidth" else 1), "GB/s" if key in ("bandwidth", "link") else "TFLOPS"
    if not re.fullmatch(_NUMBER, value) or not least <= float(value) <= 1e6:
        raise InputError(f"--gpu {text}: {key} must be a number of {unit}, from {least} to 1000000")
    return key, float(value)
