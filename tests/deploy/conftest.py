import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

CUSTOM_KINDS = {"ServiceMonitor", "PrometheusRule", "ScaledObject"}  # kubernetes-validate has no schemas for these


@pytest.fixture
def deploy():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture
def tool(deploy):
    """Runs a program in deploy/, with no cluster to reach, and gives what it printed."""

    def run(*command, succeeds=True):
        env = os.environ | {"KUBECONFIG": os.devnull}
        result = subprocess.run(list(map(str, command)), cwd=deploy, env=env, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout if succeeds else result.stderr

    return run


@pytest.fixture
def render(tool, tmp_path):
    """The chart's objects by kind and name, once Kubernetes' schemas accept them."""

    def objects(*flags, release="w", validate=True, **values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        text = tool("helm", "template", release, "helm/weir", "-n", "llm", *flags, "--values", tmp_path / "values.json")
        documents = [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]
        for document in documents:
            if validate and document["kind"] not in CUSTOM_KINDS:
                import kubernetes_validate  # plain `make test` loads this file without the dev extra

                kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
        return {f"{document['kind']}/{document['metadata']['name']}": document for document in documents}

    return objects
