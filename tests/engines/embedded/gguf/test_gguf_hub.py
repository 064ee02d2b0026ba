"""OWNER/REPOSITORY:QUANTIZATION, through the hub's own client and a hub on loopback."""

import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from completiond import StartupError
from completiond.service.loading.gguf_source import locate_gguf, names_gguf

pytestmark = pytest.mark.embedded
COMMIT = "1" * 40
FILES = [
    *("m-Q5_K_M.gguf", "m-UD-Q5_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-bf16.gguf", "m-f16.gguf"),
    *("mmproj-m-f16.gguf", "small-Q4_0.gguf", "large-Q4_0.gguf", "m.Q2_K.gguf.part1of2"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "m-q6_k-00001-of-00002.gguf", "m-q6_k.gguf", "README.md"),
]


class Hub(BaseHTTPRequestHandler):
    """A file holds its own name."""

    def do_GET(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        listing = {"id": "some/m", "sha": COMMIT, "siblings": [{"rfilename": f} for f in FILES]}
        body, error = (name or json.dumps(listing)).encode(), None
        if "/absent" in self.path or ("/gated/" in self.path and name):
            error = "GatedRepo" if name else "RepoNotFound"
        self.send_response(401 if error else 200)
        headers = {"X-Error-Code": error or "", "X-Repo-Commit": COMMIT}
        headers |= {"ETag": sha256(body).hexdigest(), "Content-Length": len(body)}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
            self.server.downloads += [name] if name else []

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, url = [], f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(model):
    assert names_gguf(model)
    return locate_gguf(model, None, False).read_text()


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q5_K_M", "m-Q5_K_M.gguf"),
        ("ud-q5_k_m", "m-UD-Q5_K_M.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q6_K", "m-q6_k.gguf"),
        ("small-Q4_0.gguf", "small-Q4_0.gguf"),
    ],
)
def test_only_the_file_that_was_named_is_downloaded(hub, ending, name):
    assert [fetch(f"some/m:{ending}")] == hub.downloads == [name]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("some/m:Q3_K", r"no file whose name ends in Q3_K\. It has .*m-Q5_K_M\.gguf"),
        ("some/m:Q4_0", r"several files .* large-Q4_0\.gguf, small-Q4_0\.gguf"),
        ("some/m:Q8_0", "only in parts.*llama-gguf-split"),
        ("some/m:Q2_K", "only in parts"),
        ("some/gated:F16", "is gated"),
        ("some/absent:F16", "was not found"),
    ],
)
def test_the_cause_is_named_before_any_download(hub, model, words):
    with pytest.raises(StartupError, match=words):
        fetch(model)
    assert not hub.downloads


def test_the_cache_serves_without_the_hub(hub, monkeypatch):
    fetch("some/m:F16")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch("some/m:F16") == "m-f16.gguf"
    with pytest.raises(StartupError, match=r"could not be listed .* cached copy has no file"):
        fetch("some/m:Q5_K_M")
    with pytest.raises(StartupError, match=r"could not be downloaded: .*offline"):
        fetch("some/other:F16")
