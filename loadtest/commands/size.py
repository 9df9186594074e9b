"""`weir size`: what fits on a GPU, before launching it."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from gateway.core.errors import InputError
from gateway.options import Parsed
from loadtest.commands.values import number
from loadtest.report.folder import check_writable, cleared
from loadtest.report.terminal import say
from loadtest.sizing.answer import answer, as_text
from loadtest.sizing.estimate import estimate, read_model
from loadtest.sizing.gpus import EXAMPLE, GPUS, parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.precision import BY_FLAG
from loadtest.sizing.roofline import estimate_profile, profile_name, speed_of
from loadtest.sizing.source import load_config
from loadtest.sizing.versions import parse_version, version_name

AUTO = -1
COUNT = click.IntRange(1, 4096)
DTYPES = ("auto", "bfloat16", "float16", "half", "float32", "float")
CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")


def _amount(text: str) -> int:
    """As vLLM reads it: 128k is 128,000 and 128K is 131,072."""
    match = re.fullmatch(r"(\d{1,13}(?:\.\d{1,6}(?=[kmg]))?)([kmgKMG]?)", text.strip())
    if not match or float(match[1]) == 0:
        raise InputError(f"{text!r} is not a positive whole number, such as 8192, 128k (128,000) or 128K (131,072)")
    base = 1024 if match[2].isupper() else 1000
    return max(1, min(1 << 50, round(float(match[1]) * int(base ** ["", "k", "m", "g"].index(match[2].lower())))))


def _length(text: str) -> int:
    return AUTO if text.lower() in ("auto", "-1") else _amount(text)


AMOUNT, LENGTH = Parsed("n", _amount), Parsed("n|auto", _length)
vllm_version_option = click.option(
    "--vllm-version",
    type=Parsed("version", parse_version),
    default=version_name(Flags.vllm_version),
    show_default=True,
    help="The release whose defaults apply.",
)


@click.command()
@click.argument("config")
@click.option("--gpu", required=True, help=f"{', '.join(GPUS)}, or one GPU's memory and speeds: 48GiB or {EXAMPLE}.")
@click.option(
    "--max-model-len", type=LENGTH, help="Tokens, or auto for the most that fit. [default: the model's limit]"
)
@click.option("--tensor-parallel-size", "-tp", "--tp", type=COUNT, default=1)
@click.option("--pipeline-parallel-size", "-pp", type=COUNT, default=1)
@click.option("--data-parallel-size", "-dp", type=COUNT, default=1)
@click.option("--enable-expert-parallel", "-ep", is_flag=True)
@click.option("--gpu-memory-utilization", type=number("share", 0.01, 1), help="[default: the version's]")
@click.option("--kv-cache-memory-bytes", type=AMOUNT, help="A fixed cache size per GPU.")
@click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), default="auto")
@click.option(
    "--quantization",
    "-q",
    type=click.Choice([*BY_FLAG, "compressed-tensors"], case_sensitive=False),
    help="For a checkpoint that is not quantised; one that is says so itself.",
)
@click.option("--kv-cache-dtype", type=click.Choice(CACHE_DTYPES, case_sensitive=False), default="auto")
@click.option("--block-size", type=COUNT)
@click.option("--max-num-seqs", type=AMOUNT)
@click.option("--max-num-batched-tokens", type=AMOUNT)
@click.option("--enable-prefix-caching/--no-enable-prefix-caching", default=None)
@click.option("--language-model-only", is_flag=True, help="Leave out the vision tower.")
@click.option("--enforce-eager", is_flag=True, help="No CUDA graphs.")
@click.option("--trust-remote-code", is_flag=True, help="Only passed on to the command.")
@click.option("--revision", help="A branch, tag or commit on the hub.")
@vllm_version_option
@click.option("--profile-out", type=click.Path(path_type=Path, dir_okay=False), help="Write an estimated twin profile.")
@click.option("--restart", is_flag=True, help="Size a later start, which finds the model already compiled.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
def command(
    config: str, gpu: str, max_model_len: int | None, profile_out: Path | None, as_json: bool, **vllm_flags: Any
) -> None:
    """Work out what fits on a GPU before launching it.

    CONFIG is a config.json, a model's folder or a Hugging Face name. The options other than --gpu, --profile-out and
    --json are vLLM's own.
    """
    device = parse_gpu(gpu)
    raw, name = load_config(config, vllm_flags["revision"] or "main")
    model = read_model(raw, vllm_flags["quantization"])
    tokens = model.shape.max_position_embeddings if max_model_len in (None, AUTO) else max_model_len
    if not tokens:
        raise InputError("the config has no max_position_embeddings; give --max-model-len as a number")
    flags = Flags(tokens, **vllm_flags)
    if max_model_len == AUTO:
        flags = replace(flags, max_model_len=estimate(model, device, flags).longest_context or tokens)
    result = answer(name, model, device, flags)
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))
    if profile_out:
        profile = estimate_profile(profile_name(config, device, flags), model, device, estimate(model, device, flags))
        check_writable(profile_out.parent)
        cleared(profile_out).write_bytes(profile.to_json())
        for line in ("", f"Wrote {profile_out}. {speed_of(profile)}", str(profile.caveat)):
            say(line, err=as_json)
