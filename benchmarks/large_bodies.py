"""The worst gap in another client's stream while the largest bodies go through: python -m benchmarks.large_bodies"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import click

from benchmarks.cpu.replica import MODEL
from benchmarks.cpu.routers import Launcher, Router
from gateway.proxy.body import HEAVY_BYTES, HEAVY_NODES
from gateway.proxy.limits import Limits

STEP = 0.005
CHAT, AUDIO = "/v1/chat/completions", "/v1/audio/transcriptions"
SIZE, NODES, VALUES = Limits().max_body_bytes - 1000, Limits().max_json_nodes - 100, Limits().max_json_values - 100


def fill(unit: bytes, size: int = SIZE) -> bytes:
    return unit * (size // len(unit))


def items(unit: bytes, count: int) -> bytes:
    """That many in the whole size. Each is padded at its %b."""
    return b",".join([unit % fill(b"a", SIZE // count - len(unit))] * count)


def message(content: bytes) -> bytes:
    return b'"messages":[{"role":"user","content":%b}]' % content


SHAPES: dict[str, Callable[[], bytes]] = {
    "a short prompt": lambda: message(b'"hello"'),
    "text": lambda: message(b'"%b"' % fill(b"some words, ")),
    "escaped text": lambda: message(b'"%b"' % fill(rb"\"[\\\u4e2d")),
    "half characters": lambda: message(b'"%b"' % fill(rb"\ud83d")),
    "an image": lambda: message(b'[{"type":"image_url","image_url":{"url":"data:;base64,%b"}}]' % fill(b"A")),
    "many images": lambda: message(b"[%b]" % items(b'{"image_url":"%b"}', NODES // 3)),
    "many messages": lambda: b'"messages":[%b]' % items(b'{"role":"user","content":"%b"}', NODES // 5),
    "empty objects": lambda: message(b"[%b]" % b",".join([b"{}"] * NODES)),
    "numbers": lambda: message(b"[%b]" % b",".join([b"0.1234567890123"] * VALUES)),
    "token ids": lambda: message(b"[%b]" % b",".join([b"123456"] * VALUES)),
    "many fields": lambda: b",".join(b'"%0120d":0' % number for number in range(NODES)),
    "large metadata": lambda: b'"metadata":{"x":[%b]}' % items(b'["%b"]', NODES // 2),
    "too many values": lambda: message(b"[%b1]" % fill(b"1,")),
    # The worst that are still read on the event loop.
    "light, half characters": lambda: message(b'"%b"' % fill(rb"\ud83d", HEAVY_BYTES - 1000)),
    "light, numbers": lambda: message(b"[%b1]" % fill(b"0.1,", NODES - 100)),
    "light, many images": lambda: message(b"[%b{}]" % (b'{"image_url":"a"},' * (HEAVY_NODES // 3 - 10))),
}


def bodies(model: str) -> Iterator[tuple[str, str, str, bytes]]:
    """The name, route, content type and bytes of each."""
    for name, fields in SHAPES.items():
        yield name, CHAT, "application/json", b'{"model":"%b","stream":true,%b}' % (model.encode(), fields())
    part = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    for name, unit in ("an upload", b"\0"), ("an upload of near boundaries", b"\r\n--edg"):
        form = part % (b"model", model.encode()) + part % (b"file", fill(unit)) + b"--edge--\r\n"
        yield name, AUDIO, "multipart/form-data; boundary=edge", form


class Sink(BaseHTTPRequestHandler):
    """A replica that reads any body and answers at once."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("content-length", str(len(page := b'{"data":[{"id":"sink"}]}')))
        self.end_headers()
        self.wfile.write(page)

    def do_POST(self) -> None:
        left = int(self.headers["content-length"])
        while left and (data := self.rfile.read(min(left, 1 << 20))):
            left -= len(data)
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def watched(gateway: Router) -> Iterator[list[tuple[float, float]]]:
    """Each gap in a stream: its seconds, and the CPU seconds that the gateway's loop used in it."""
    gaps: list[tuple[float, float]] = []
    done, used = threading.Event(), Path(f"/proc/{gateway.process.pid}/schedstat")
    request = {"model": MODEL, "messages": [{"content": "count"}], "max_tokens": 1 << 20, "stream": True}
    connection = HTTPConnection(gateway.url.removeprefix("http://"))
    connection.request("POST", CHAT, json.dumps(request))
    response = connection.getresponse()

    def watch() -> None:
        before = None
        while response.read1() and not done.is_set():
            now = monotonic(), int(used.read_text().split()[0]) / 1e9
            if before:
                gaps.append((now[0] - before[0], now[1] - before[1]))
            before = now

    (watcher := threading.Thread(target=watch)).start()
    try:
        sleep(10 * STEP)
        yield gaps
        sleep(10 * STEP)
    finally:
        done.set()
        watcher.join()
        connection.close()


def measure(gateway: Router, path: str, kind: str, body: bytes) -> tuple[int, float, float]:
    with watched(gateway) as gaps:
        connection = HTTPConnection(gateway.url.removeprefix("http://"))
        connection.request("POST", path, body, {"content-type": kind})
        status = connection.getresponse().status
        connection.close()
    return status, max(seconds for seconds, _ in gaps), max(cpu for _, cpu in gaps)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--edited", is_flag=True, help="By an alias, with resumable streams, so that each body is rewritten.")
@click.option("--checkout", type=click.Path(exists=True, path_type=Path), help="Run weir from there.")
def main(rounds: int, edited: bool, checkout: Path | None) -> None:
    with ExitStack() as stack:
        launcher = Launcher(Path(stack.enter_context(TemporaryDirectory())), checkout=checkout)
        sink = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Sink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        replica = stack.enter_context(launcher.replica("--step", STEP))
        launcher.backends = [replica.url, f"http://127.0.0.1:{sink.server_port}"]
        settings = {"resume_streams": True, "models": {"sink": {"aliases": "alias"}}} if edited else {}
        gateway = stack.enter_context(launcher.weir("weir", settings))
        click.echo(f"{'Body':30}{'MiB':>5}{'Status':>8}{'Worst gap, ms':>15}{'CPU in a gap, ms':>18}")
        for name, path, kind, body in bodies("alias" if edited else "sink"):
            statuses, gaps, cpu = zip(*(measure(gateway, path, kind, body) for _ in range(rounds)), strict=True)
            figures = f"{statuses[-1]:8}{median(gaps) * 1000:15.0f}{median(cpu) * 1000:18.0f}"
            click.echo(f"{name:30}{len(body) / 2**20:5.0f}{figures}")


if __name__ == "__main__":
    main()
