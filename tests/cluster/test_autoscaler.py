"""Kubernetes' own autoscaler on the chart's two metrics, which a stand-in for prometheus-adapter offers."""

import ssl
import time

import pytest

from tests.processes import wait_for
from tests.scripted import ScriptedReplica

pytestmark = pytest.mark.cluster
GROUP = "external.metrics.k8s.io"
APIS, EXTERNAL = "/apis/apiregistration.k8s.io/v1/apiservices", f"/apis/{GROUP}/v1beta1"


@pytest.fixture
def offer(cluster):
    """Sets the external metrics. None is one that has no series."""

    def metrics(**values):
        for name, value in values.items():
            items = [] if value is None else [{"metricName": name, "value": str(value)}]
            found = {"kind": "ExternalMetricValueList", "apiVersion": f"{GROUP}/v1beta1", "items": items}
            adapter.pages[f"{EXTERNAL}/namespaces/hpa/{name}"] = (200, found)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.folder / "server.pem")
    with ScriptedReplica(tls=tls) as adapter:
        adapter.default = lambda turn: turn.reply(404, b"")
        resources = [{"name": "weir_steady", "namespaced": True, "kind": "ExternalMetricValueList", "verbs": ["get"]}]
        listing = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": f"{GROUP}/v1beta1"}
        adapter.pages[EXTERNAL] = (200, listing | {"resources": resources})
        alias = {"type": "ExternalName", "externalName": "127.0.0.1"}
        cluster.create("/api/v1/namespaces/default/services", "adapter", spec=alias)
        service = {"namespace": "default", "name": "adapter", "port": adapter.port}
        spec = {"group": GROUP, "version": "v1beta1", "service": service, "insecureSkipTLSVerify": True}
        cluster.create(APIS, f"v1beta1.{GROUP}", spec=spec | {"groupPriorityMinimum": 100, "versionPriority": 100})
        wait_for(lambda: cluster.api.get(EXTERNAL).is_success)
        yield metrics
        cluster.api.delete(f"{APIS}/v1beta1.{GROUP}")


def test_a_signal_in_doubt_scales_up_and_never_down(cluster, offer):
    def replicas():
        return cluster.get("/apis/apps/v1/namespaces/hpa/deployments/w-vllm")["spec"]["replicas"]

    def failed_on(metric):
        hpa = cluster.get("/apis/autoscaling/v2/namespaces/hpa/horizontalpodautoscalers/w-vllm")
        return any(
            each["status"] == "False" and metric in each["message"] for each in hpa["status"].get("conditions", ())
        )

    offer(weir_demand_replicas=None, weir_steady=None)
    scaling = {"enabled": True, "kind": "hpa", "threshold": 1, "maxReplicas": 12, "scaleDownWindowSeconds": 0}
    cluster.release("hpa", vllm={"replicas": 8})
    cluster.release("hpa", autoscaling=scaling)
    wait_for(lambda: failed_on("weir_demand_replicas"))
    offer(weir_demand_replicas=1)
    wait_for(lambda: failed_on("weir_steady"))
    time.sleep(2)  # two more of its decisions
    assert replicas() == 8
    offer(weir_demand_replicas=11)
    wait_for(lambda: replicas() == 11)
    offer(weir_demand_replicas=2, weir_steady=0)
    wait_for(lambda: replicas() == 2)
    cluster.release("hpa", autoscaling=scaling)
    assert replicas() == 2
    cluster.helm("uninstall", "w", "--namespace", "hpa")
