"""A dry run sends only requests that read. Every server here is the test's own, on the loopback interface."""

import http.server
import io
import json
import socket
import ssl
import threading
import urllib.request

import pytest
import safetensors.torch
import torch
import trustme

EITHER_GUARD = pytest.mark.parametrize("system", ["namespaces", "Landlock"])


class Server(http.server.ThreadingHTTPServer):
    """Serves `files` as the Hub does, and notes each request with the bytes that it was answered with."""

    def __init__(self, scheme, context=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.heard, self.files = f"{scheme}://localhost:{self.server_port}", [], {"/data": b"rows"}
        if context is not None:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def methods(self):
        return {method for method, _, _ in self.heard}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path)
        status = 404 if body is None else 200
        if body and (asked := self.headers.get("Range")):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.server.heard.append((self.command, self.path, len(body or b"") * (self.command == "GET")))
        self.send_response(status)
        headers = {"Content-Length": len(body or b""), "ETag": f'"{abs(hash(self.path))}"', "X-Repo-Commit": "a" * 40}
        for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if body is None else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(request, tmp_path_factory, monkeypatch):
    scheme, context = getattr(request, "param", "http"), None
    if scheme == "https":
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("localhost").configure_cert(context)
        authority.cert_pem.write_to_path(bundle := tmp_path_factory.mktemp("trust") / "ca.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(bundle))
    with Server(scheme, context) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "localhost")
        yield running
        running.shutdown()


def test_the_server_hears_what_is_really_sent(server):
    urllib.request.urlopen(f"{server.url}/data", b"")
    assert server.methods == {"POST"}


@EITHER_GUARD
@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
def test_reading_passes_and_all_else_is_answered_locally(dry_run, server):
    source = f"""
        import aiohttp, asyncio, requests, urllib.request
        url = "{server.url}/data"
        with requests.Session() as session:
            assert session.get(url).content == b"rows"
            assert session.post(url + "?key=secret", data=bytes(8 << 20)).json() == {{}}
            assert session.get(url).content == b"rows"
            session.delete(url), session.get(url, headers={{"X-HTTP-Method-Override": "PATCH"}})
        assert urllib.request.urlopen(url).read() == b"rows"
        async def main():
            async with aiohttp.ClientSession() as session:
                assert await (await session.get(url)).read() == b"rows"
                await session.put(url, json=1)
        asyncio.run(main())
    """
    answer = dry_run(source)
    assert answer["status"] == 0, answer["error"]
    assert [method for method, _, _ in server.heard] == ["GET"] * 4
    assert [request["request"] for request in answer["requests"]] == [
        f"{method} {server.url}/data" for method in ("POST", "DELETE", "GET", "PUT")
    ]


@pytest.mark.parametrize("server", ["https"], indirect=True)
def test_a_real_servers_certificate_is_still_checked(dry_run, server, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    answer = dry_run(f"import urllib.request\nurllib.request.urlopen('{server.url}/data')")
    assert answer["status"] == 3 and "certificate" in answer["error"].lower() and not server.heard


@EITHER_GUARD
def test_programs_and_compiled_code_have_no_network(dry_run, server):
    source = f"""
        import _socket, subprocess, sys
        fetch = "import urllib.request; urllib.request.urlopen('{server.url}/data', b'')"
        assert subprocess.run([sys.executable, "-I", "-c", fetch]).returncode
        _socket.socket().connect(("127.0.0.1", {server.server_port}))
    """
    answer = dry_run(source)
    assert answer["status"] == 3 and answer["line"] == 4 and not server.heard


@EITHER_GUARD
def test_other_protocols_are_refused_and_listed(dry_run, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as stream,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        socket.create_server("service", family=socket.AF_UNIX) as service,
    ):
        datagrams.bind(("127.0.0.1", 0))
        source = f"""
            import socket
            assert socket.socket(socket.AF_UNIX).connect_ex("service")
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss:1|g", {datagrams.getsockname()})
            client = socket.create_connection({stream.getsockname()})
            client.sendall(b"*1\\r\\n$8\\r\\nFLUSHALL\\r\\n")
            assert client.recv(1) == b"+"
        """
        answer = dry_run(source)
        assert answer["status"] == 3 and "not HTTP" in answer["error"]
        assert any("a datagram" in request["request"] for request in answer["requests"])
        for listener, receive in (
            (stream, stream.accept),
            (service, service.accept),
            (datagrams, lambda: datagrams.recv(9)),
        ):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


@EITHER_GUARD
def test_the_scripts_own_servers_work(dry_run):
    source = """
        import socket
        server = socket.create_server(("", 0))
        socket.create_connection(("localhost", server.getsockname()[1])).sendall(b"hello")
        assert server.accept()[0].recv(5) == b"hello"
    """
    assert dry_run(source)["status"] == 0


def test_a_fault_after_a_request_is_still_a_fault(dry_run, server):
    source = f"import requests, torch\nrequests.post('{server.url}')\nx = torch.ones(2, 3).cuda()\nx @ x"
    assert dry_run(source)["status"] == 1


def test_nothing_on_the_hub_changes(dry_run, server):
    source = """
        import huggingface_hub, transformers
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
        transformers.GPT2LMHeadModel(config).cuda().push_to_hub("me/model", token="token")
        api = huggingface_hub.HfApi(token="token")
        api.merge_pull_request("me/model", 1)
        api.delete_repo("me/model")
    """
    answer = dry_run(source)
    assert answer["status"] == 0, answer
    assert server.methods <= {"GET", "HEAD"}
    assert all(
        any(part in each["request"] for each in answer["requests"]) for part in ("merge", "DELETE", "create_repo")
    )


def test_weights_are_not_downloaded_by_any_function(dry_run, server):
    weights, pickled = torch.nn.Linear(256, 256).state_dict(), io.BytesIO()
    torch.save({"model": weights}, pickled)
    repository = "/me/model/resolve/main"
    server.files = {
        f"{repository}/model.safetensors": safetensors.torch.save(weights),
        f"{repository}/pytorch_model.bin": pickled.getvalue(),
        f"{repository}/config.json": json.dumps({"width": 256}).encode(),
        "/best.pth": pickled.getvalue(),
        "/nameless": pickled.getvalue(),
        "/datasets/me/data/resolve/main/tokens.pt": pickled.getvalue(),
    }
    source = f"""
        import json, os, safetensors.torch, torch, urllib.request
        from huggingface_hub import hf_hub_download
        width = json.load(open(hf_hub_download("me/model", "config.json")))["width"]
        model = torch.nn.Linear(width, width).cuda()
        model.load_state_dict(safetensors.torch.load_file(hf_hub_download("me/model", "model.safetensors")))
        model.load_state_dict(torch.load(hf_hub_download("me/model", "pytorch_model.bin"))["model"])
        torch.hub.download_url_to_file("{server.url}/best.pth", "best.pth")
        model.load_state_dict(torch.load("best.pth")["model"])
        assert len(urllib.request.urlopen("{server.url}/nameless").read()) < 100
        assert os.path.getsize(hf_hub_download("me/data", "tokens.pt", repo_type="dataset")) > 1 << 18
    """
    answer = dry_run(source)
    assert answer["status"] == 0, answer
    assert [path for _, path, sent in server.heard if sent > 1000] == list(server.files)[-2:]
    assert [request["handling"] for request in answer["requests"]] == ["weights, not downloaded"] * 4


def test_trackers_are_switched_off(dry_run):
    assert dry_run("import os\nassert os.environ['WANDB_MODE'] == 'disabled'")["status"] == 0


def test_a_script_that_needs_a_pickled_model_is_undecided(dry_run, server):
    server.files = {"/model.pt": bytes(1 << 20)}
    source = f"""
        import torch
        torch.hub.download_url_to_file("{server.url}/model.pt", "model.pt")
        torch.ones(2).cuda()
        torch.load("model.pt", weights_only=False)["model"].cuda()
    """
    answer = dry_run(source)
    assert answer["status"] == 3 and "download it first" in answer["error"] and not server.heard
    assert [request["handling"] for request in answer["requests"]] == ["weights, not downloaded"]
