"""A real etcd, API server and controller manager on loopback, with a kubeconfig of their own."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import trustme

from tests.processes import Process, environment, free_port, listening, wait_for

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "weir"
CONTROLLERS = "deployment,replicaset,endpointslice,disruption,garbagecollector,serviceaccount,horizontalpodautoscaling"
MERGE = {"content-type": "application/merge-patch+json"}


class Cluster:
    def __init__(self, folder, api):
        self.folder, self.api = folder, api

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def names(self, path):
        return sorted(item["metadata"]["name"] for item in self.get(path)["items"])

    def create(self, path, name, **content):
        self.api.post(path, json={"metadata": {"name": name}} | content).raise_for_status()

    def patch(self, path, **content):
        self.api.patch(path, json=content, headers=MERGE).raise_for_status()

    def helm(self, *args, succeeds=True):
        """What it printed. None of the developer's settings for Helm or Kubernetes applies."""
        env = {name: value for name, value in environment().items() if not name.startswith(("HELM_", "KUBE", "XDG_"))}
        command = ["helm", "--kubeconfig", str(self.folder / "kubeconfig"), *map(str, args)]
        result = subprocess.run(command, env=env | {"HOME": str(self.folder)}, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr

    def release(self, namespace, *flags, succeeds=True, **values):
        """Install or upgrade the release `w`."""
        (self.folder / "values.json").write_text(json.dumps(values))
        where = ("w", CHART, "--namespace", namespace, "--create-namespace", "--values", self.folder / "values.json")
        return self.helm("upgrade", "--install", *where, *flags, succeeds=succeeds)

    @contextmanager
    def defining(self, group, version, *kinds):
        """Minimal definitions of an operator's kinds, which accept any content."""
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        for kind in kinds:
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
            self.create(path, f"{kind.lower()}s.{group}", spec=spec)
        wait_for(lambda: all(f'"{kind}"' in self.api.get(f"/apis/{group}/{version}").text for kind in kinds))
        try:
            yield
        finally:
            for kind in kinds:
                self.api.delete(f"{path}/{kind.lower()}s.{group}")
            wait_for(lambda: not any(name.endswith(group) for name in self.names(path)))


@contextmanager
def control_plane(folder):
    store, peer, port = (first := free_port(3)), first + 1, first + 2
    token, authority, server = secrets.token_hex(), trustme.CA(), f"https://127.0.0.1:{port}"
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    etcd = f"""etcd --data-dir=etcd --listen-client-urls=http://127.0.0.1:{store}
        --advertise-client-urls=http://127.0.0.1:{store} --listen-peer-urls=http://127.0.0.1:{peer}"""
    apiserver = f"""kube-apiserver --etcd-servers=http://127.0.0.1:{store} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16
        --tls-cert-file=server.pem --tls-private-key-file=server.pem --token-auth-file=tokens.csv
        --authorization-mode=RBAC --service-account-issuer={server} --service-account-key-file=accounts.pem
        --service-account-signing-key-file=accounts.pem"""
    manager = f"""kube-controller-manager --kubeconfig=kubeconfig --secure-port=0 --leader-elect=false
        --controllers={CONTROLLERS} --horizontal-pod-autoscaler-sync-period=1s"""
    with ExitStack() as stack:
        stack.enter_context(Process(etcd.split(), cwd=folder)).wait_for(lambda: listening(store), what="etcd")
        headers = {"authorization": f"Bearer {token}"}
        api = stack.enter_context(
            httpx.Client(base_url=server, headers=headers, verify=False, trust_env=False, timeout=60)
        )

        def answers(path):
            with suppress(httpx.TransportError):
                return api.get(path).is_success

        stack.enter_context(Process(apiserver.split(), cwd=folder)).wait_for(lambda: answers("/readyz"))
        controllers = stack.enter_context(Process(manager.split(), cwd=folder))
        controllers.wait_for(lambda: answers("/api/v1/namespaces/default/serviceaccounts/default"))
        yield Cluster(folder, api)
