"""A stand-in for one node: it runs a namespace's pods as plain processes, by their rendered commands, probes and hooks.

The pod with the address 10.x.y.z listens on 127.x.y.z. `weir sim` stands in for vLLM. Images, resource limits, security
contexts and network policies are not applied.
"""

import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, dropwhile

import httpx

from tests.processes import WEIR, Process, listening

DNS_TTL = 30  # CoreDNS's, as kubeadm sets it
SERVICE_LAG = 2  # seconds for a change of endpoints to reach a node's rules
# A pod resolves names from the node's own file alone.
WITH_DNS = 'mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$@"'


def on_loopback(address):
    return "127" + address.removeprefix("10")


class Kubelet:
    def __init__(self, cluster, namespace, folder):
        self.exits = {}  # by pod
        self._cluster, self._namespace, self._folder = cluster, namespace, folder
        self._base = f"/api/v1/namespaces/{namespace}"
        self._addresses = (f"10.{net}.0.{host}" for net in [random.randrange(1, 95)] for host in count(2))
        self._deleted, self._runs, self._views, self._dns = {}, [], [(0, {})], {}
        self._stop, self._threads = threading.Event(), ThreadPoolExecutor(32)
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        (folder / "hosts").write_text("")

    def __enter__(self):
        self._cluster.create("/api/v1/nodes", self._namespace)
        self._runs.append(self._threads.submit(self._watch))
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._threads.shutdown()
        self.check()

    def check(self):
        for run in self._runs:
            if run.done():
                run.result()

    def endpoints(self, service):
        """Where a new connection to the Service may go."""
        return next(view for at, view in reversed(self._views) if at < time.monotonic() - SERVICE_LAG).get(service, [])

    def fewest(self, service):
        """The lowest count of its ready pods since it first had one."""
        return min(dropwhile(lambda n: not n, (len(view.get(service, ())) for _, view in self._views)))

    def _watch(self):
        while not self._stop.wait(0.5):
            for pod in self._cluster.get(f"{self._base}/pods")["items"]:
                name = pod["metadata"]["name"]
                if name not in self._deleted:
                    self._deleted[name] = threading.Event()
                    self._runs.append(self._threads.submit(self._run, name, pod["spec"], next(self._addresses)))
                if "deletionTimestamp" in pod["metadata"]:
                    self._deleted[name].set()
            self._follow_endpoints()

    def _follow_endpoints(self):
        view, now = {}, time.monotonic()
        for each in self._cluster.get(f"/apis/discovery.k8s.io/v1/namespaces/{self._namespace}/endpointslices")[
            "items"
        ]:
            ready = [end["addresses"][0] for end in each["endpoints"] or () if end["conditions"]["ready"]]
            view.setdefault(each["metadata"]["labels"]["kubernetes.io/service-name"], []).extend(
                map(on_loopback, ready)
            )
        self._views.append((now, view))
        due = [name for name, found in view.items() if found and self._dns.get(name, (0,))[0] < now]
        self._dns |= {name: (now + DNS_TTL, view[name]) for name in due}
        if due:
            lines = [f"{a} {n} {n}.{self._namespace}.svc\n" for n, (_, found) in self._dns.items() for a in found]
            with (self._folder / "hosts").open("r+") as hosts:  # in place, since it is mounted, and never empty
                hosts.write("".join(lines).ljust(2000))

    def _command(self, name, spec, host):
        container = spec["containers"][0]
        args, volumes = container["args"], {volume["name"]: volume for volume in spec.get("volumes", ())}
        for mount in container.get("volumeMounts", ()):
            if source := volumes[mount["name"]].get("configMap"):
                (self._folder / name).mkdir()
                for file, text in self._cluster.get(f"{self._base}/configmaps/{source['name']}")["data"].items():
                    (self._folder / name / file).write_text(text)
                args = [arg.replace(mount["mountPath"], name) for arg in args]
        if container["name"] == "gateway":
            return ["unshare", "--map-root-user", "--mount", "sh", "-c", WITH_DNS, "-", *WEIR, *args, "--host", host]
        if container["name"] == "vllm":
            port = next(arg for arg in args if arg.startswith("--port="))
            return [*WEIR, "sim", "llama-8b-h100", "--model", args[0], port, "--host", host]
        return [*args, "--bind", host]

    def _run(self, name, spec, address):
        path, container, host = f"{self._base}/pods/{name}", spec["containers"][0], on_loopback(address)
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        self._cluster.create(f"{path}/binding", name, target={"kind": "Node", "name": self._namespace})
        with Process(self._command(name, spec, host), cwd=self._folder) as process:

            def passes(probe):
                if "tcpSocket" in probe:
                    return listening(ports[probe["tcpSocket"]["port"]], host)
                with suppress(httpx.TransportError):
                    url = f"http://{host}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
                    answer = process.http.get(url, timeout=probe["timeoutSeconds"], headers={"connection": "close"})
                    return answer.status_code < 400

            probes = {kind: container.get(f"{kind}Probe") for kind in ("startup", "readiness", "liveness")}
            probes = {kind: probe for kind, probe in probes.items() if probe}
            due, failures, ready = dict.fromkeys(probes, 0), dict.fromkeys(probes, 0), False
            while not (self._deleted[name].wait(0.2) or self._stop.is_set()):
                assert process.popen.poll() is None, f"{name} exited:\n{process.output()}"
                for kind in ["startup"] if "startup" in probes else list(probes):
                    if time.monotonic() < due[kind]:
                        continue
                    due[kind] = time.monotonic() + probes[kind]["periodSeconds"]
                    failures[kind] = 0 if passes(probes[kind]) else failures[kind] + 1
                    failed = failures[kind] >= probes[kind]["failureThreshold"]
                    assert kind == "readiness" or not failed, f"{name} failed its {kind} probe"
                    if kind == "startup" and not failures[kind]:
                        del probes[kind]
                    elif kind == "readiness" and (failed if ready else not failures[kind]):
                        self._report(path, address, ready := not ready)
            if self._deleted[name].is_set():
                self._terminate(name, spec, process)
                self._cluster.api.delete(path, params={"gracePeriodSeconds": 0})

    def _report(self, path, address, ready):
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}
        self._cluster.patch(f"{path}/status", status=status)

    def _terminate(self, name, spec, process):
        """The hook counts against the grace period, and a pod that outlasts that is an error."""
        deadline = time.monotonic() + spec["terminationGracePeriodSeconds"]
        if hook := spec["containers"][0].get("lifecycle", {}).get("preStop"):
            subprocess.run(hook["exec"]["command"], check=True, timeout=deadline - time.monotonic())
        process.signal(signal.SIGTERM)
        self.exits[name] = process.popen.wait(deadline - time.monotonic())
