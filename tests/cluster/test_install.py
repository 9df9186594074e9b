"""Install, upgrade and removal. No node runs these pods."""

import pytest

from tests.cluster.control_plane import CHART
from tests.processes import wait_for

pytestmark = pytest.mark.cluster
OPERATOR = ("monitoring.coreos.com", "v1", "ServiceMonitor", "PrometheusRule")
KEDA = ("keda.sh", "v1alpha1", "ScaledObject")


def test_the_defaults_install_on_a_plain_cluster_and_leave_nothing_behind(cluster):
    assert "no Prometheus Operator" in cluster.release("plain")
    base = "/api/v1/namespaces/plain"
    wait_for(lambda: len(cluster.names(f"{base}/pods")) == 5)
    assert "no KEDA" in cluster.release("plain", autoscaling={"enabled": True}, succeeds=False)
    cluster.helm("uninstall", "w", "--namespace", "plain")
    wait_for(lambda: not any(cluster.names(f"{base}/{kind}") for kind in ("pods", "services", "configmaps", "secrets")))


def test_monitors_follow_the_operators_definitions(cluster):
    def made(plural):
        return cluster.names(f"/apis/monitoring.coreos.com/v1/namespaces/watched/{plural}")

    with cluster.defining(*OPERATOR[:3]):
        assert "monitoring.labels.release=" in cluster.release("watched")
        assert made("servicemonitors") == ["w-metrics"]
    with cluster.defining(*OPERATOR):
        assert "monitoring.labels.release=" not in cluster.release("watched", monitoring={"labels": {"release": "s"}})
        assert (made("servicemonitors"), made("prometheusrules")) == (["w-metrics"], ["w-rules"])
        cluster.helm("uninstall", "w", "--namespace", "watched")
        assert made("servicemonitors") + made("prometheusrules") == []


@pytest.mark.parametrize("server_side", ["true", "false"])  # as Helm 4 and Helm 3 apply a release
def test_an_upgrade_leaves_the_count_to_the_autoscaler(cluster, server_side):
    namespace = f"scaled-{server_side}"
    path, how = f"/apis/apps/v1/namespaces/{namespace}/deployments/w-vllm", f"--server-side={server_side}"
    with cluster.defining(*KEDA):
        cluster.release(namespace, how, vllm={"replicas": 8})
        cluster.release(namespace, how, autoscaling={"enabled": True})
        assert cluster.get(path)["spec"]["replicas"] == 8
        assert cluster.names(f"/apis/keda.sh/v1alpha1/namespaces/{namespace}/scaledobjects") == ["w-vllm"]
        cluster.patch(f"{path}/scale", spec={"replicas": 5})
        notes = cluster.release(namespace, how, autoscaling={"enabled": True, "maxReplicas": 4})
        assert cluster.get(path)["spec"]["replicas"] == 5 and "loses the excess" in notes
        cluster.release(namespace, how, *["--force-conflicts"] * (server_side == "true"), vllm={"replicas": 3})
        assert cluster.get(path)["spec"]["replicas"] == 3
        cluster.helm("uninstall", "w", "--namespace", namespace)


def test_tensor_parallel_servers_and_a_second_model(cluster):
    def release():
        scaling = {"enabled": True, "kind": "hpa", "minReplicas": 3}
        more = {"small": {"model": "s", "tensorParallelSize": 1, "replicas": 1, "autoscaling": scaling}}
        return cluster.release("tp", "--values", CHART / "values-tp.yaml", extraModels=more)

    assert "create secret generic hf-token" in release()
    assert cluster.get("/apis/apps/v1/namespaces/tp/deployments/w-small-vllm")["spec"]["replicas"] == 3
    wait_for(lambda: sum("vllm" in name for name in cluster.names("/api/v1/namespaces/tp/pods")) == 5)
    cluster.create("/api/v1/namespaces/tp/secrets", "hf-token", stringData={"HF_TOKEN": "dummy"})
    assert "hf-token" not in release()
    cluster.helm("uninstall", "w", "--namespace", "tp")
