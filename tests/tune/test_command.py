import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from gateway.config.reader import read_config
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.studies.tune import race
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.files import deployment_files, serve_command
from loadtest.studies.tune.hardware import Profiled
from loadtest.twin.fleet import parse_fleet
from tests.tune.test_search import sized
from tests.vllm.servers import REAL_VLLM, VENV, vllm_environment

CHART = Path(__file__).parents[2] / "deploy/helm/weir"
# A step with one of these prompts stalls every stream for longer than the TPOT limit.
STALLS = "--sim llama-8b-h100 --workload 6000x8 --limit 40 --slo ttft=2s,tpot=50ms --policy round-robin"
EVERYTHING = Candidate(
    policy="lmetric",
    replicas=3,
    tensor_parallel_size=2,
    quantization="fp8",
    kv_cache_dtype="fp8",
    max_num_batched_tokens=768,
    long_prefill_token_threshold=512,
    kv_offloading_size=64,
)


def test_it_finds_a_gain_that_weir_capacity_sees_too(tune, weir):
    done = tune(f"{STALLS} --gpu-hour-price 2")
    found = done.summary
    baseline, best = found["baseline"], found["best"]
    assert (baseline["replicas"], baseline["policy"], baseline["vllm_args"]) == (1, "round-robin", [])
    assert best["capacity_rps"] > 1.4 * baseline["capacity_rps"]
    assert best["cost_per_million_tokens"] < baseline["cost_per_million_tokens"]
    assert found["runners_up"]
    assert found["limited_by"].startswith("The GPU's time, which goes mostly to prefill")
    assert shlex.split(found["command"])[3:] == best["vllm_args"]
    assert all(found["command"] in text and "Runner-up" in text for text in (done.stdout, done.page))
    assert len(done.rows()) == found["requests"]
    shown_again = weir("report out", out=None).stdout
    assert all(text in shown_again for text in (found["headline"], found["command"], "Runner-up"))

    config = read_config(done.folder / "weir.yaml").settings()
    assert (config.policy, str(config.slo)) == ("round-robin", "ttft=2s,tpot=50ms")

    flags = {name[2:].replace("-", "_"): int(value) for name, value in zip(*[iter(best["vllm_args"])] * 2, strict=True)}
    Path("best.json").write_bytes(parse_fleet(["llama-8b-h100"])[0].with_flags(**flags).profile.to_json())
    again = weir(f"capacity {STALLS.replace('llama-8b-h100', 'best.json')} --repeats 1", out="again")
    assert again.summary["capacity_rps"] > 1.4 * baseline["capacity_rps"]


def test_it_says_so_when_the_defaults_are_as_good(tune):
    done = tune("--sim llama-8b-h100 --workload 32x2 --concurrency 2 --limit 12 --slo e2e=45ms --policy lmetric")
    assert done.summary["best"] == done.summary["baseline"]
    assert done.stdout.startswith("vLLM's defaults are as good")


def test_a_host_that_is_slower_than_its_gpu_is_named_as_the_limit(tune):
    done = tune(
        "--sim qwen-27b-h100-slow-host --workload 300x16 --limit 40 --slo ttft=1s,tpot=90ms --policy round-robin"
    )
    assert done.summary["limited_by"].startswith("The host's CPU")


def test_an_slo_that_nothing_meets_gets_no_files_and_status_1(tune):
    done = tune("--sim llama-8b-h100 --workload 32x2 --limit 10 --slo ttft=1ms", status=1)
    assert (done.summary["verdict"], done.summary["best"]["capacity_rps"]) == ("none", 0)
    assert done.stdout.startswith("Failed: No deployment reaches 90% attainment.")
    assert not (done.folder / "values.yaml").exists()


def test_ctrl_c_keeps_the_best_so_far(tune, monkeypatch):
    def run_heat(entry, real=race.run_heat):
        if "a prompt" in entry.subject.name:
            raise KeyboardInterrupt
        return real(entry)

    monkeypatch.setattr(race, "run_heat", run_heat)
    done = tune(STALLS, status=130)
    found = done.summary
    assert (found["interrupted"], found["basis"], found["verdict"]) == (True, "searched", "tuned")
    assert yaml.safe_load((done.folder / "values.yaml").read_text())["vllm"]["args"] == found["best"]["vllm_args"]
    assert "half that was searched" in done.stdout


def test_a_config_is_sized_labelled_and_cut_down_to_its_demand(tune, model):
    done = tune(
        f"{model} --gpu h100 --gpus 8 --workload 4000x4 --limit 30 --slo ttft=300ms --demand 9 --policy lmetric"
    )
    found = done.summary
    assert found["estimated"]
    assert "estimated" in done.stdout
    assert found["best"]["gpus"] < 8
    assert found["best"]["capacity_rps"] >= 9


def test_a_demand_is_met_on_a_heavier_unseen_half_too(tune):
    rows = [f"{second},{prompt},2" for second, prompt in enumerate([200] * 20 + [4000] * 20)]
    Path("t.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens", *rows]))
    found = tune("--sim llama-8b-h100:4 --trace t.csv --slo ttft=300ms --demand 12 --policy round-robin").summary
    assert (found["best"]["replicas"], found["best"]["capacity_rps"] >= 12) == (2, True)


@pytest.mark.parametrize(
    ("policy", "most"), [("--policy round-robin", 12), ("--policy slack", 6), ("", 6)], ids=["quick", "slack", "any"]
)
def test_a_long_trace_is_cut_shorter_where_slack_may_run_and_says_so(tune, monkeypatch, policy, most):
    monkeypatch.setattr("loadtest.studies.tune.study.MOST_IN_HALF", 12)
    monkeypatch.setattr("loadtest.studies.tune.study.MOST_UNDER_SLACK", 6)
    Path("t.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens", *(f"{at},4000,2" for at in range(40))]))
    done = tune(f"--sim llama-8b-h100 --trace t.csv --slo ttft=200ms {policy}")
    assert f"cut to its first {most} requests" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("workload", "offloads"),
    [
        ("agent --scale 0.1 --think-cap 1s --duration 10 --retries 2 --policy round-robin", True),
        ("1500x16 --turns 3 --limit 45 --retries 2", False),
    ],
)
def test_sessions_and_retries_on_every_core(weir, workload, offloads):
    [spec] = parse_fleet(["llama-8b-h100"])
    Path("small.json").write_bytes(spec.with_flags(kv_tokens=40_000 if offloads else None).profile.to_json())
    found = weir(f"tune --sim small.json --workload {workload} --slo ttft=500ms,tpot=50ms").summary
    assert "2 retries" in found["workload"]
    assert found["best"]["capacity_load"] >= found["baseline"]["capacity_load"] > 0
    assert ("--kv-offloading-size" in found["best"]["vllm_args"]) == offloads


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--slo ttft=1s", "give either --sim"),
        ("--sim llama-8b-h100", "within an SLO"),
        ("--sim llama-8b-h100 --sim qwen-27b-h100", "of one kind"),
        ("--sim llama-8b-h100 --allow fp8-cache", "--allow needs a model's CONFIG"),
        ("--sim llama-8b-h100 --confirm-loads 2", "only with --confirm"),
        ("model extra --gpu h100", "'extra' is not expected"),
        ("model", "give the kind of GPU"),
        ("model --gpu 7GiB,bandwidth=900,tflops=90", "does not fit on 1 x"),
        ("model --gpu h100 --max-model-len auto", "as a number"),
    ],
)
def test_bad_input(tune, model, line, cause):
    assert cause in tune(f"{line} --workload chat", status=2).output


@pytest.mark.services
def test_the_values_make_the_chart_start_the_same_deployment(tmp_path):
    arguments = sized(allowed=["fp8-cache", "fp8-weights"]).vllm_args(EVERYTHING)
    files = deployment_files(
        "org/m", EVERYTHING, arguments, Settings(slo=Slo.parse("ttft=2s+60ms/1k"), shedding="none")
    )
    (tmp_path / "values.yaml").write_text(files["values.yaml"])
    command = ["helm", "template", "w", CHART, "--values", tmp_path / "values.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}
    deployment = objects["Deployment", "w-vllm"]["spec"]
    pod = deployment["template"]["spec"]
    [vllm] = pod["containers"]
    assert (deployment["replicas"], vllm["resources"]["limits"]["nvidia.com/gpu"], vllm["args"][0]) == (3, 2, "org/m")
    assert [word for word in vllm["args"] if "tensor-parallel" in word] == ["--tensor-parallel-size=2"]
    assert set(arguments) - set(vllm["args"]) == {"--tensor-parallel-size", "2"}
    assert (pod["volumes"][0]["emptyDir"]["sizeLimit"], vllm["resources"]["requests"]["memory"]) == ("80Gi", "128Gi")
    (tmp_path / "weir.yaml").write_text(objects["ConfigMap", "w-gateway"]["data"]["weir.yaml"])
    settings = read_config(tmp_path / "weir.yaml").settings()
    assert (settings.policy, str(settings.slo), settings.shedding) == ("lmetric", "ttft=2s+60ms/1k", "none")


PARSE = """
import json, sys
from vllm.config import SchedulerConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.loads(sys.argv[1]):
    serve.validate(given := parser.parse_args(words[1:]))
    names = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold")
    SchedulerConfig(max_model_len=8192, is_encoder_decoder=False, **{name: getattr(given, name) for name in names})
    print("parsed", json.dumps(vars(given), default=str))
"""


@REAL_VLLM[0]
def test_vllm_takes_the_line(model):
    hybrid = Profiled(parse_fleet(["qwen-27b-h100+256GiB"]), None)
    arguments = sized(allowed=["fp8-cache", "fp8-weights"]).vllm_args(EVERYTHING), hybrid.vllm_args(EVERYTHING)
    lines = [shlex.split(serve_command(str(model), each)) for each in arguments]
    environment = {"PATH": os.environ["PATH"], "HOME": str(model), "HF_HUB_OFFLINE": "1"} | vllm_environment()
    command = [VENV / "bin/python", "-c", PARSE, json.dumps(lines)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("parsed "))
    expected = {name: value for name, value in vars(EVERYTHING).items() if value and name not in ("policy", "replicas")}
    assert expected.items() <= first.items()
    assert (first["max_num_seqs"], second["max_num_seqs"], second["language_model_only"]) == (768, 128, True)
