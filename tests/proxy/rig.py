"""A whole gateway on a thread of the test's process, before scripted replicas."""

import asyncio
import json
import socket
import threading
from http.client import HTTPResponse

import httpx
import uvloop

from gateway.config.reader import ConfigSource
from gateway.service import Gateway
from tests.processes import PATIENCE, free_port, wait_for

CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}
STREAM = HELLO | {"stream": True}


class Rig:
    def __init__(self, replicas, settings):
        self.replicas, self.port = replicas, free_port()
        self.records, self.errors = [], []
        self._settings = {"backends": [r.url for r in replicas], "port": self.port, "policy": "round-robin"} | settings
        self.url = f"{'https' if 'tls_cert' in settings else 'http'}://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._run()), daemon=True)
        self._thread.start()
        assert self._listening.wait(PATIENCE) and not self.errors, self.errors

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(lambda _, context: self.errors.append(context))
        try:
            self.gateway = gateway = Gateway(ConfigSource(None, self._settings))
            self.proxy, self.server, finish = gateway.proxy, gateway.server, gateway.telemetry.finish
            gateway.telemetry.finish = lambda record, *more: (finish(record, *more), self.records.append(record))
            running = asyncio.create_task(gateway.run())
            while not (running.done() or (self.server.started and gateway.fleet.looked_at)):
                await asyncio.sleep(0.002)
            self._listening.set()
            await running
        except Exception as error:
            self.errors.append(error)
        self._listening.set()

    def share(self, *scripts):
        """Scripts for the coming requests, whichever replica gets them. `received` becomes one list too."""
        for replica in self.replicas:
            replica.scripts, replica.received = self.replicas[0].scripts, self.replicas[0].received
        self.replicas[0].next(*scripts)

    @property
    def received(self):
        return self.replicas[0].received

    def record(self, number=1):
        wait_for(lambda: len(self.records) >= number, what=f"record {number}")
        return self.records[number - 1]

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)
        connection.sendall(data)
        return connection

    def exchange(self, data):
        """Send raw bytes. The status and the body of the answer."""
        with self.connect(data) as connection:
            return read_response(connection)

    def call(self, function):
        """On the gateway's own thread."""
        self._loop.call_soon_threadsafe(function)

    def begin_drain(self):
        self.server.should_exit = True
        wait_for(lambda: self.proxy.draining)

    def close(self):
        """Stop, and check that nothing was left behind."""
        self.http.close()
        if self._thread.is_alive() and not self.proxy.draining:
            wait_for(lambda: not any(client.busy for client in list(self.server.clients)), what="requests to end")
            self.server.should_exit = True
        self._thread.join(PATIENCE)
        dispatcher = self.gateway.dispatcher
        assert not self.errors
        assert not dispatcher.queued and not any(replica.requests for replica in dispatcher.replicas.values())
        assert self.proxy.held_bytes == 0 and not self.proxy.exchanges


def raw(body=HELLO, path=CHAT, headers=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n%b" % (path.encode(), headers, len(body), body)


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def read_until(connection, marker):
    data = b""
    while marker not in data:
        piece = connection.recv(65536)
        assert piece, data
        data += piece
    return data


def payloads(body):
    """The JSON of each event in a stream."""
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]
