"""A real Prometheus on loopback that scrapes every second."""

import shutil
from contextlib import contextmanager

import yaml

from tests.processes import Process, free_port, listening


class Prometheus(Process):
    def query(self, expression):
        """The instant result, as (labels, value) pairs."""
        answer = self.http.get("/api/v1/query", params={"query": expression}).json()
        assert answer["status"] == "success", f"{expression}: {answer}"
        return [(sample["metric"], float(sample["value"][1])) for sample in answer["data"]["result"]]

    def samples(self, expression):
        """The first result that is not empty."""
        return self.wait_for(lambda: self.query(expression), what=expression)


@contextmanager
def prometheus(folder, jobs, rule_files=(), labels=None):
    """`jobs` maps a job's name to its targets' URLs. Targets get `labels` or `labels(job)`, as from discovery."""
    assert shutil.which("prometheus"), "prometheus is not on PATH"
    labels_of = labels if callable(labels) else lambda job: labels or {}
    scrapes = [
        {
            "job_name": name,
            "static_configs": [{"targets": [url.removeprefix("http://") for url in urls], "labels": labels_of(name)}],
        }
        for name, urls in jobs.items()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": list(map(str, rule_files)),
        "scrape_configs": scrapes,
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address=127.0.0.1:{port}"]
    with Prometheus(["prometheus", *flags], port, cwd=folder) as server:
        server.wait_for(lambda: listening(port) and server.http.get("/-/ready").is_success, what="Prometheus")
        yield server
