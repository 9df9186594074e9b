"""A liveness probe that fails for a frozen or dead engine, but not for a paused one, or a vLLM without the route."""

import http.client
import sys

connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("GET", "/health_generate")
answer = connection.getresponse()
body = answer.read()
if answer.status == 404:
    connection.request("GET", "/health")
    answer = connection.getresponse()
sys.exit(0 if answer.status == 200 or b'"sleeping"' in body else f"{answer.status} {body!r}")
