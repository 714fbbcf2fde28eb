"""What passes through the gateway, and what it answers by itself."""

import gzip
import json
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import pytest

from otel_claude.testing import Call, Fail, Reply
from tests.support import MODEL, agent, eventually, params, user

from .conftest import ask, finish

pytestmark = pytest.mark.slow


def sdk_client(client, **options):
    return anthropic.Anthropic(base_url=str(client.base_url), api_key="fake", **options)


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_is_billed_and_has_its_tools(stream, shell):
    api = shell.serve([Call("search", {"q": 1}), Call("lookup", {"q": 2}), "Done."])
    process, client = shell.open("--usd", "5", "--name", "nightly", "--tenant", "acme", "--label", "team=search")

    assert agent(sdk_client(client), stream=stream).content[0].text == "Done."

    done, run = finish(process), shell.recorded()
    assert (done.returncode, done.stderr) == (0, f"otel-claude: ${api.usd:.4f} for 3 turns and 2 tool calls.\n")
    assert (run["agent"], run["tenant"], run["labels"]) == ("nightly", "acme", {"team": "search"})
    assert run["usd"] == pytest.approx(api.usd)
    assert [(tool["name"], tool["outcome"]) for tool in run["tools"]] == [("search", "ok"), ("lookup", "ok")]
    assert "fake" not in shell.record.read_text()


def test_a_request_arrives_as_it_was_sent(shell):
    api = shell.serve()
    process, client = shell.open("--usd", "5")
    body = json.dumps(params(unknown_field="é"), indent=3, ensure_ascii=False).encode()
    headers = {"anthropic-beta": "a,b", "authorization": "Bearer token", "x-own": "1"}

    client.post("/v1/messages?beta=true", content=body, headers=headers).raise_for_status()
    client.post("/v1/messages", content=gzip.compress(body), headers={"content-encoding": "gzip"}).raise_for_status()
    client.post("/v1/messages", content=iter([body[:9], body[9:]])).raise_for_status()

    assert [request.raw for request in api.requests] == [body] * 3
    assert headers.items() <= api.requests[0].headers.items()
    assert api.requests[0].headers["host"] == api.url.removeprefix("http://")
    finish(process)
    assert shell.recorded()["usd"] == pytest.approx(api.usd)


def test_a_body_that_cannot_be_unpacked_is_the_clients_error(shell):
    response = shell.open()[1].post("/v1/messages", json=params(), headers={"content-encoding": "gzip"})

    assert (response.status_code, "content-encoding" in response.text) == (400, True)


def test_only_the_secret_path_leads_anywhere(shell):
    api = shell.serve()
    _, client = shell.open()
    origin, secret, _ = str(client.base_url).rstrip("/").rsplit("/", 2)

    for prefix in ("", "/anthropic", f"/{secret[::-1]}/anthropic", f"/{secret}", f"/{secret}/bedrock"):
        assert client.post(f"{origin}{prefix}/v1/messages", json=params()).status_code == 404

    assert api.request_count == 0


def test_a_stop_is_a_402_that_is_not_retried_and_free_paths_still_work(shell):
    api = shell.serve(Reply(Call("search"), output_tokens=1000))
    process, client = shell.open("--usd", "0.05")

    with pytest.raises(anthropic.APIStatusError) as raised:
        agent(sdk_client(client))

    response = raised.value.response
    assert (response.status_code, response.headers["x-should-retry"]) == (402, "false")
    error = response.json()["error"]
    assert (error["type"], error["message"][-12:]) == ("billing_error", "Raise --usd.")
    assert sdk_client(client).messages.count_tokens(model=MODEL, messages=user()).input_tokens > 0
    done = finish(process)
    assert (done.returncode, done.stderr.count("\n")) == (124, 1)
    assert error["message"] in done.stderr
    assert 0.025 < api.usd <= 0.05


@pytest.mark.parametrize(
    ("variables", "config", "named"),
    [
        ({"OTEL_CLAUDE_LIMITS_USD": "0"}, "", "Raise OTEL_CLAUDE_LIMITS_USD."),
        ({"OTEL_CLAUDE_BUDGET_USD": "0.0001"}, "", "Raise OTEL_CLAUDE_BUDGET_USD"),
        ({}, "[limits]\nusd = 0", "Raise limits.usd in team.toml"),
        ({}, "[limits]\nturns = 0", "limits.turns in team.toml"),
    ],
)
def test_a_stop_names_what_the_person_set(variables, config, named, shell):
    shell.serve()
    shell.env |= variables
    (shell.home / "team.toml").write_text(config)
    _, client = shell.open("--config", "team.toml")

    assert named in ask(client).json()["error"]["message"]


def test_litellm_gets_a_stop_with_a_status_that_it_knows(shell):
    _, client = shell.open("--usd", "0")

    response = client.post("/v1/messages", json=params(), headers={"user-agent": "litellm/1.81.10"})

    assert (response.status_code, "Raise --usd" in response.text) == (400, True)


@pytest.mark.parametrize("version", ["", "/v1"])
def test_a_client_that_expects_the_version_in_the_address_is_metered(version, shell):
    api = shell.serve()
    shell.env["ANTHROPIC_BASE_URL"] += version
    process, client = shell.open()

    client.post("/messages", json=params()).raise_for_status()

    finish(process)
    assert shell.recorded()["usd"] == pytest.approx(api.usd)


def test_a_stream_that_reaches_the_cap_ends_with_an_error_event(shell):
    api = shell.serve(Reply(output_tokens=100_000, tokens_per_second=10_000))
    process, client = shell.open("--usd", "0.25")

    events = ask(client, max_tokens=128_000, stream=True).text.strip().split("\n\n")

    assert events[-1].startswith("event: error\n")
    assert ".reply" not in json.loads(events[-1].partition("data: ")[2])["error"]["message"]
    assert ask(client, max_tokens=128_000).status_code == 402  # Claude Code asks again, without streaming
    assert finish(process).returncode == 124
    assert 0.12 < api.usd <= 0.26


def test_a_minutes_budget_asks_the_program_to_wait(shell):
    shell.serve(Reply("Done.", output_tokens=1000))
    (shell.home / "team.toml").write_text(
        'store = "memory://"\n[[budgets]]\nname = "pace"\nusd = 0.02\nwindow = "minute"'
    )
    process, client = shell.open("--config", "team.toml")

    refusal = eventually(lambda: (response := ask(client)).is_error and response)

    assert (refusal.status_code, refusal.json()["error"]["type"]) == (429, "rate_limit_error")
    assert 1 <= int(refusal.headers["retry-after"]) <= 60
    assert finish(process).returncode == 0


def test_money_that_another_call_holds_asks_the_program_to_wait(shell):
    api = shell.serve([Reply("Done.", delay=60), "Done."])
    shell.env |= {"OTEL_CLAUDE_MAX_WAIT": "0", "OTEL_CLAUDE_HOLDS": "worst_case"}
    process, client = shell.open("--usd", "0.2")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask, client, max_tokens=12_000)
        eventually(lambda: api.in_flight)
        refusal = ask(client, max_tokens=12_000)
        done = finish(process)

    assert (refusal.status_code, refusal.headers["retry-after"], done.returncode) == (429, "1", 0)


def test_many_calls_at_once_stay_within_the_cap(shell):
    api = shell.serve(Reply("Done.", output_tokens=1000, delay=0.05))
    process, client = shell.open("--usd", "0.2")

    with ThreadPoolExecutor(20) as pool:
        statuses = set(pool.map(lambda n: ask(client, stream=n % 2 == 0).status_code, range(20)))

    assert finish(process).stderr.count("\n") == 1  # with no advice on the repeats or the waiting
    assert statuses == {200, 402}
    assert 0.1 < api.usd <= 0.2
    assert shell.recorded()["usd"] == pytest.approx(api.usd)


def test_a_client_that_hangs_up_closes_the_upstream_call(shell):
    api = shell.serve(Reply(output_tokens=100_000, tokens_per_second=100))
    process, client = shell.open()

    with client.stream("POST", "/v1/messages", json=params(max_tokens=100_000, stream=True)) as response:
        assert next(response.iter_lines()) == "event: message_start"  # long before the reply's end

    eventually(lambda: api.in_flight == 0)
    finish(process)
    assert 0 < shell.recorded()["usd"] < 0.05


@pytest.mark.parametrize("stream", [False, True])
def test_an_upstreams_error_passes_through_and_is_free(stream, shell):
    api = shell.serve(Fail(429))
    process, client = shell.open("--usd", "1")

    ours, theirs = (client.post(f"{url}/v1/messages", json=params(stream=stream)) for url in ("", api.url))

    assert (ours.status_code, ours.content) == (429, theirs.content)
    assert theirs.headers.keys() - ours.headers.keys() == {"transfer-encoding"}
    assert (finish(process).returncode, shell.recorded()["usd"]) == (0, 0)


def test_a_stream_that_breaks_upstream_breaks_for_the_program_too(shell):
    shell.serve(Reply("Some words.", cut_after=3))
    process, client = shell.open()

    with pytest.raises(Exception, match="incomplete chunked read"):
        ask(client, stream=True)

    finish(process)
    assert shell.recorded()["usd"] > 0


def test_an_upstream_that_cannot_be_reached_gives_a_502(shell):
    process, client = shell.open("--usd", "1")

    response = ask(client)

    assert response.status_code == 502
    assert f"could not reach {shell.closed_port.removeprefix('http://')}" in response.json()["error"]["message"]
    assert (finish(process).returncode, shell.recorded()["usd"]) == (0, 0)


def test_a_huge_request_is_refused_before_it_is_sent(shell):
    api = shell.serve()
    process, client = shell.open()
    url = client.base_url

    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(
            f"POST {url.path}v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: {10**9}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")

    assert (api.request_count, "had no cap" in finish(process).stderr) == (0, False)


@pytest.mark.parametrize("options", [(), ("--usd", "5")])
def test_a_batch_is_refused_under_a_cap_and_otherwise_mentioned(options, shell):
    shell.serve()
    process, client = shell.open(*options)

    response = client.post("/v1/messages/batches", json={"requests": [{"custom_id": "a", "params": params()}]})

    assert response.status_code == (402 if options else 200)
    assert "batches" in finish(process).stderr


def test_the_gateway_uses_the_proxy_and_the_command_does_not_for_the_gateway(shell):
    proxy = shell.serve(variable="HTTP_PROXY")
    shell.env["NO_PROXY"] = "localhost"
    script = 'echo "$NO_PROXY $no_proxy"; http_proxy=$HTTP_PROXY curl -s "$ANTHROPIC_BASE_URL/v1/messages" -d "$0"'

    done = shell.run("--", "sh", "-c", script, json.dumps(params()))

    assert done.stdout.startswith("localhost,127.0.0.1 localhost,127.0.0.1\n")
    (request,) = proxy.requests
    assert request.headers["host"] == shell.closed_port.removeprefix("http://")
    assert shell.recorded()["usd"] == pytest.approx(proxy.usd)


def test_litellms_variable_keeps_an_upstream_of_its_own(shell):
    usual, litellms = shell.serve(), shell.serve(variable="ANTHROPIC_API_BASE")
    shell.env["ANTHROPIC_API_BASE"] += "/v1/messages"

    shell.run("--", "sh", "-c", 'curl -s "$ANTHROPIC_API_BASE/v1/messages" -d "$0"', json.dumps(params()))

    assert (usual.request_count, litellms.request_count) == (0, 1)
    assert shell.recorded()["usd"] == pytest.approx(litellms.usd)


class Counter(BaseHTTPRequestHandler):
    """Its reply is compressed, and has the size of the request as its count of input tokens."""

    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["content-length"])))
        reply = {"type": "message", "model": MODEL, "content": [], "usage": {"input_tokens": size, "output_tokens": 0}}
        self.send_response(200)
        self.send_header("content-encoding", "gzip")
        self.end_headers()
        self.wfile.write(gzip.compress(json.dumps(reply | {"stop_reason": "end_turn"}).encode()))

    def log_message(self, *_):
        pass


@pytest.fixture
def certificate(shell):
    """That of a `Counter` behind TLS, which is made the upstream."""
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", "key", "-out", "ca"], cwd=shell.home, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(shell.home / "ca", shell.home / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Counter) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        shell.env["ANTHROPIC_BASE_URL"] = f"https://127.0.0.1:{server.server_port}"
        yield str(shell.home / "ca")
        server.shutdown()


def test_an_upstreams_certificate_is_checked(certificate, shell):
    response = ask(shell.open()[1])

    assert (response.status_code, "certificate" in response.text) == (502, True)


def test_a_compressed_reply_from_behind_ones_own_certificate_is_charged(certificate, shell):
    shell.env["NODE_EXTRA_CA_CERTS"] = certificate
    process, client = shell.open()

    tokens = ask(client).json()["usage"]["input_tokens"]

    finish(process)
    assert shell.recorded()["usd"] == pytest.approx(tokens * 3e-6)


def test_an_upload_may_be_larger_than_a_request_for_a_reply(certificate, shell):
    shell.env["SSL_CERT_FILE"] = certificate

    response = shell.open()[1].post("/v1/files", content=bytes(70 * 2**20))

    assert response.json()["usage"]["input_tokens"] == 70 * 2**20
