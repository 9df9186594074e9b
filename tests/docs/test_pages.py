"""The manual's links lead somewhere, and its commands run.

Each `weir` command in a shell block runs as written, in a folder that has the files it names, with its URLs turned to
simulated replicas and its load cut short. Only `weir up` is left out, since it needs vLLM and a GPU.
"""

import gzip
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import WEIR, Process, gateway, run_weir, sim
from tests.sizing.configs import HYBRID

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ADMIN_KEY = "the-admin-key"
SHORTER = {
    "bench": "--duration 2s --warmup 0s",
    "compare": "--duration 3s --repeats 2",
    "capacity": "--duration 2s --repeats 1 --max-load 4",
    "autoscale": "--confirm 0 --signal demand",
    "tune": "--limit 40 --policy round-robin",
    "serve": "--port 0 --host 127.0.0.1",
    "sim": "--port 0",
}
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


def commands(page):
    blocks = re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "\n".join(blocks).replace("\\\n", " ").splitlines()
    found = (re.match(r"(?:\$ )?(?:\w+=\S+ )*(?:\.venv/bin/)?weir (?!up )(.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def programs(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def save_policy(folder):
    (folder / "mine.py").write_text(programs(ROOT / "docs/writing-a-policy.md")[0])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path):
    save_policy(tmp_path)
    for program in programs(page):
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def servers():
    with (
        sim("llama-8b-h100@20", replicas=2) as replicas,
        gateway("--slo", "ttft=1s", "--admin-key", ADMIN_KEY, backends=replicas.urls) as running,
    ):
        yield replicas.urls, {"WEIR_URL": running.url, "WEIR_ADMIN_KEY": ADMIN_KEY}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, servers):
    folder = tmp_path_factory.mktemp("manual")
    save_policy(folder)
    rows = [(second, 200 + second % 7 * 300, 20 + second % 5 * 30) for second in range(0, 3600, 2)]
    azure = [f"2023-11-16 18:{second // 60:02}:{second % 60:02},{prompt},{output}" for second, prompt, output in rows]
    (folder / "azure_2023_conv.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *azure]))
    mooncake = "".join(
        json.dumps({"timestamp": second * 1000, "input_length": 1024, "output_length": output, "hash_ids": [0, second]})
        + "\n"
        for second, _, output in rows
    )
    for name in ("conversation", "synthetic"):
        (folder / f"mooncake_{name}.jsonl.gz").write_bytes(gzip.compress(mooncake.encode()))
    (folder / "weir.yaml").write_text(json.dumps({"backends": servers[0]}))
    for name, config in (("meta-llama/Llama-3.1-70B", LLAMA_70B), ("Qwen/Qwen3.5-27B", HYBRID)):
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    load = ["--sim", "llama-8b-h100", "--trace", "azure_2023_conv.csv", "--speed", 20, "--limit", 200]
    assert run_weir("bench", *load, "--out", "earlier", cwd=folder).returncode == 0
    (folder / "earlier" / "requests.jsonl").rename(folder / "requests.log")
    return folder


def on_loopback(arguments, urls):
    """Each distinct URL becomes one of the replicas, so that nothing else is ever contacted."""
    chosen = {}

    def replica(match):
        return chosen.setdefault(match[0], urls[len(chosen) % len(urls)])

    return [re.sub(r"(?:dns\+)?https?://[^\s,]+", replica, argument) for argument in arguments]


@pytest.mark.services
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run(page, folder, servers):
    urls, env = servers
    for written in commands(page):
        arguments = on_loopback(written, urls) + SHORTER.get(written[0], "").split()
        if (written[0] in ("serve", "sim") and "--check" not in written) or "--stay" in written:
            with Process([*WEIR, *arguments], cwd=folder) as server:
                server.wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.output()))
            continue
        done = run_weir(*arguments, cwd=folder, env=env, timeout=600)
        if written == ["experiment", "promote"]:  # a moment after the start there is no winner to promote
            assert "no winner" in done.stderr.lower()
        else:
            assert done.returncode == 0, f"weir {shlex.join(written)}\n{done.stdout}\n{done.stderr}"
