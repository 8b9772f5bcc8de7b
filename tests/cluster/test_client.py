"""The HTTP client, against a stand-in for a dashboard behind a proxy."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from qbisect.cluster import client
from qbisect.errors import InputError


@pytest.fixture
def proxy(monkeypatch):
    """A client, and the faults that its next requests meet: a status, or None for a connection that is cut."""
    faults = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := faults.pop(0) if faults else 200:
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps({"ray_version": "2.61.0", "status": "SUCCEEDED"}).encode())

        do_POST = do_GET

    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setattr(client, "RETRY", client.RETRY.new(backoff_factor=0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield client.Client(f"http://127.0.0.1:{server.server_port}"), faults
        server.shutdown()


def test_waiting_outlasts_a_proxys_errors(proxy):
    cluster, faults = proxy
    faults += [502, None, 503, 504]
    assert [job["status"] for job in cluster.watch("id")] == ["SUCCEEDED"]
    faults += [502] * 20
    with pytest.raises(InputError, match="answers 502"):
        cluster.job("id")


def test_a_job_is_never_submitted_twice(proxy):
    cluster, faults = proxy
    faults += [502, 200]
    with pytest.raises(InputError, match="answers 502"):
        cluster.submit({})
    assert faults == [200]
