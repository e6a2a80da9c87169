"""A hub that withholds a model or never answers, with a local server in its place."""

import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from cmtmae_mm import UserError, load_encoder

NO_PERMISSION = "Please enable access to public gated repositories in your token settings"
REFUSALS_OF_GATED = {
    "no token": (401, {"X-Error-Code": "GatedRepo"}),
    "terms not accepted": (403, {"X-Error-Code": "GatedRepo"}),
    "token without the right": (403, {"X-Error-Message": NO_PERMISSION}),
}
ANSWERS = REFUSALS_OF_GATED | {"no such model": (401, {"X-Error-Code": "RepoNotFound"})}


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    status, headers = ANSWERS[request.param]

    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize("hub", REFUSALS_OF_GATED, indirect=True)
@pytest.mark.parametrize("name", ["some/model", "test_vit.r160_in1k", "ViT-B-32:laion2b_s34b_b79k"])
def test_a_gated_model_is_called_so(hub, name):
    with pytest.raises(UserError, match=rf"(?s)^{name} is a gated model.*hf auth login"):
        load_encoder(name)


@pytest.mark.parametrize("hub", ["no such model"], indirect=True)
def test_a_wrong_name_is_still_called_so(hub):
    with pytest.raises(UserError, match="A hub name is like"):
        load_encoder("some/model")


def test_a_hub_that_never_answers_is_given_up_on(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("cmtmae_mm.weights.downloads.HUB_PATIENCE", 0.2)
        for name in ("some/model", "vit_tiny_patch16_224.augreg_in21k"):
            with pytest.raises(UserError, match="the hub cannot be reached"):
                load_encoder(name)
    assert not constants.HF_HUB_OFFLINE
