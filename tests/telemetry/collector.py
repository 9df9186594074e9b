"""An OTLP receiver on loopback, over HTTP or gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


class Collector:
    def __init__(self, protocol):
        self.spans, self.metrics, self.resource, self.bytes = [], {}, {}, b""
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop()

    def named(self, name):
        return sorted((span for span in self.spans if span.name == name), key=lambda span: span.start_time_unix_nano)

    def _take(self, path, body):
        self.bytes += body
        if "trace" in path:
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.resource = attributes(group.resource)
                self.spans += [span for scope in group.scope_spans for span in scope.spans]
        else:
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.metrics |= {metric.name: metric for scope in group.scope_metrics for metric in scope.metrics}
        return b""

    def _serve_http(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                take(self.path, self.rfile.read(int(self.headers["content-length"])))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        take = self._take

        class Handler(grpc.GenericRpcHandler):
            def service(self, call):
                return grpc.unary_unary_rpc_method_handler(lambda body, _: take(call.method, body))

        server = grpc.server(ThreadPoolExecutor(2), [Handler()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(0)
        return port
