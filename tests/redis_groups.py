"""Real Sentinel groups and Clusters on loopback. Each has `url`, `nodes`, `master()` and `fail_over()`."""

import signal
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import redis
import trustme

from tests.processes import Process, free_port, listening, wait_for

PASSWORD, SENTINEL_PASSWORD, NAME = "redis-secret", "sentinel-secret", "fleet"


class RedisGroup:
    """Servers that ask for a password, and with `tls` for a client's certificate."""

    def __init__(self, stack, tls):
        self._stack, self.nodes = stack, []
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weir-redis-")))
        self._scheme, self._tls = "rediss" if tls else "redis", {}
        if tls:
            authority, ca, pem = trustme.CA(), self._folder / "ca.pem", self._folder / "both.pem"
            authority.cert_pem.write_to_path(ca)
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            self._tls = {"ssl_ca_certs": str(ca), "ssl_certfile": str(pem), "ssl_keyfile": str(pem)}

    def start(self, *lines, password=PASSWORD, flags=(), port=None):
        port = port or free_port()
        listen = [f"port {port}"]
        if self._tls:
            ca, pem = self._tls["ssl_ca_certs"], self._tls["ssl_certfile"]
            listen = ["port 0", f"tls-port {port}", f"tls-ca-cert-file {ca}", f"tls-cert-file {pem}"]
            listen += [f"tls-key-file {pem}", "tls-replication yes", "tls-cluster yes"]
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "redis.conf").write_text("\n".join(["bind 127.0.0.1", f"requirepass {password}", *listen, *lines]))
        node = self._stack.enter_context(Process(["redis-server", folder / "redis.conf", *flags], port, cwd=folder))
        node.wait_for(lambda: listening(port), what="Redis")
        client = redis.Redis("127.0.0.1", port, password=password, ssl=bool(self._tls), protocol=2, **self._tls)
        node.client = self._stack.enter_context(client)
        return node

    def add_node(self, *lines, port=None):
        usual = ('save ""', f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0")
        self.nodes.append(self.start(*usual, *lines, port=port))
        return self.nodes[-1]

    def url_of(self, nodes, kind="", path="", **options):
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
        return f"{self._scheme}{kind}://:{PASSWORD}@{hosts}{path}?{urlencode(self._tls | options)}"


class SentinelGroup(RedisGroup):
    def __init__(self, stack, tls):
        super().__init__(stack, tls)
        port = self.add_node().port
        watch = [f"monitor {NAME} 127.0.0.1 {port} 2", f"auth-pass {NAME} {PASSWORD}"]
        watch += [f"down-after-milliseconds {NAME} 1000", f"failover-timeout {NAME} 2000"]
        self._replicate(port)
        lines = [f"sentinel {line}" for line in watch]
        self.sentinels = [self.start(*lines, password=SENTINEL_PASSWORD, flags=["--sentinel"]) for _ in range(3)]
        self.url = self.url_of(self.sentinels, "+sentinel", f"/{NAME}/1", sentinel_password=SENTINEL_PASSWORD)
        for each in self.sentinels:
            wait_for(lambda each=each: each.client.sentinel_master(NAME)["num-other-sentinels"] == 2)

    def master(self):
        port = self.sentinels[-1].client.sentinel_master(NAME)["port"]
        return next(node for node in self.nodes if node.port == port)

    def fail_over(self, fault=signal.SIGKILL):
        """Signal the master, or with None depose it, and wait for the next. It may be called again."""
        old, sentinel = self.master(), self.sentinels[-1].client
        if not any(node is not old and node.popen.poll() is None for node in self.nodes):
            self._replicate(old.port)
        wait_for(lambda: any(each["flags"] == "slave" for each in sentinel.sentinel_slaves(NAME)), what="a replica")
        if fault:
            old.signal(fault)
        else:
            wait_for(lambda: _accepts(sentinel, "SENTINEL FAILOVER", NAME))
        wait_for(lambda: self.master() is not old, what="a new master")

    def _replicate(self, port):
        replica = self.add_node(f"replicaof 127.0.0.1 {port}")
        wait_for(lambda: replica.client.info("replication")["master_link_status"] == "up")


class ClusterGroup(RedisGroup):
    """Three masters, and a replica of the first, which is the only node in `url` and holds most slots."""

    def __init__(self, stack, tls):
        super().__init__(stack, tls)
        for epoch, slots in enumerate([(0, 12000), (12001, 14000), (14001, 16383), None], 1):
            port = free_port(2)
            lines = ("cluster-enabled yes", f"cluster-port {port + 1}", "cluster-node-timeout 1000")
            run = self.add_node(*lines, port=port).client.execute_command
            run("CLUSTER", "SET-CONFIG-EPOCH", epoch)
            if slots:
                run("CLUSTER", "ADDSLOTSRANGE", *slots)
            run("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, self.nodes[0].port + 1)
        first, replica = self.nodes[0].client, self.nodes[-1].client
        wait_for(lambda: _accepts(replica, "CLUSTER", "REPLICATE", first.execute_command("CLUSTER", "MYID")))
        wait_for(lambda: replica.info("replication")["master_link_status"] == "up")
        for node in self.nodes:
            wait_for(lambda node=node: b"slave" in node.client.execute_command("CLUSTER", "NODES"))
            wait_for(lambda node=node: b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO"))
        first.publish("offset", "a replica that has copied nothing is not promoted")
        self.url = self.url_of(self.nodes[:1])

    def master(self):
        return self.nodes[-1] if self.nodes[-1].client.role()[0] == b"master" else self.nodes[0]

    def fail_over(self, fault=signal.SIGKILL):
        self.nodes[0].signal(fault)
        wait_for(lambda: self.master() is self.nodes[-1], what="a new master")


def _accepts(client, *command):
    with suppress(redis.ResponseError):
        return client.execute_command(*command) or True


@contextmanager
def sentinel_group(tls=False):
    """A master, its replica and three Sentinels."""
    with ExitStack() as stack:
        yield SentinelGroup(stack, tls)


@contextmanager
def cluster_group(tls=False):
    with ExitStack() as stack:
        yield ClusterGroup(stack, tls)
