"""Hub ids, through the real client and a hub of our own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import constants

from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import released_module
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.runs import export_run
from tests import tiny_cosmos3
from tests.tiny_models import transformer, write_native, write_pipeline

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """`acme/open` and `acme/gated` hold the same files. Like the real one, it lists a gated repository's."""

    def do_GET(self):
        path, files = unquote(self.path.partition("?")[0]), self.server.files
        self.server.requests.append(path)
        if "acme/open" not in path and "acme/gated" not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            info = {"id": "acme/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif "gated" in path:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = files[path.partition(f"{COMMIT}/")[2]]
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(data)}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_pipeline(tmp_path / "repository", sharded=True)
    write_native(folder / "model.pt", transformer(1))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        server.requests = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("source", "seed"), [("acme/open", 0), ("acme/open@a/branch", 0), ("acme/open/model.pt", 1)])
def test_only_the_transformer_is_downloaded(hub, source, seed):
    net = CosmosDiT.from_pretrained(source, rope_scale=(1, 3, 3))
    assert torch.equal(net.proj_out.weight, transformer(seed).proj_out.weight)
    assert not [path for path in hub.requests if "/vae/" in path or "/text_encoder/" in path]
    assert any("a/branch" in path for path in hub.requests) == ("@" in source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("acme/gated", "gated. Accept its licence at https://huggingface.co/acme/gated.*hf auth login.*local path"),
        ("acme/gated/model.pt", "acme/gated is gated"),
        ("acme/typo", "no local path, and Hugging Face did not serve it"),
        ("acme/open/typo.pt", "nor in that Hugging Face repository"),
    ],
)
def test_refusals_say_what_to_do(hub, source, message):
    with pytest.raises(InputError, match=message):
        CosmosDiT.from_pretrained(source)


def test_cosmos3_fetches_the_parts_that_it_uses_and_for_an_export_all(hub, tmp_path):
    def contents(folder):
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    hub.files = contents(tiny_cosmos3.write_pipeline(tmp_path / "cosmos3"))
    module = released_module("acme/open")
    assert module.generate("a cat", num_frames=1, height=16, width=16, steps=1).shape == (1, 3, 1, 16, 16)
    assert not module.text_encoder.system_prompt and not any("vision_encoder" in path for path in hub.requests)
    assert contents(tmp_path / export_run("acme/open", tmp_path / "copy")) == hub.files
