"""A test that needs a real model skips without a network, and fails for any other reason."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants


def test_only_a_missing_network_skips(hub, tmp_path, monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises((OSError, pytest.skip.Exception)) as raised:
            hub("maker/model")
        server.shutdown()
    assert "404" in str(raised.value) and raised.type is not pytest.skip.Exception
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(pytest.skip.Exception):
        hub("maker/model")
