"""What `otel-claude run` adds to a call, beside LiteLLM's proxy: `python -m benchmarks.gateway [PATH_OF_LITELLM]`.

Each is a process of its own before one canned upstream. Calls go direct and through each in turn, on open connections,
and a figure is the median of the paired differences in wall time. The gateway has a cap, and LiteLLM has no database.
"""

import asyncio
import http.client
import json
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

MODEL = "claude-sonnet-4-6"
HEADERS = {"x-api-key": "sk-fake", "anthropic-version": "2023-06-01", "content-type": "application/json"}
SENTENCE = "Where is the parcel that I ordered last week, and when will it come? " * 4
USAGE = {"input_tokens": 100, "output_tokens": 20}
REPLY = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "usage": USAGE}
CALLS, STREAMS, DELTAS, SECONDS_A_DELTA = 150, 200, 100, 0.03


def body(messages=1, **more):
    history = [{"role": ("user", "assistant")[n % 2], "content": f"{n} {SENTENCE}"} for n in range(messages)]
    return json.dumps({"model": MODEL, "max_tokens": 8000, "messages": history, **more}).encode()


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


async def answer(request):
    asked = await request.json()
    if not asked.get("stream"):
        return web.json_response(REPLY | {"content": [{"type": "text", "text": "Soon."}], "stop_reason": "end_turn"})
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(event("message_start", message=REPLY | {"content": []}))
    await response.write(event("content_block_start", index=0, content_block={"type": "text", "text": ""}))
    delta = event("content_block_delta", index=0, delta={"type": "text_delta", "text": "A few words. "})
    for _ in range(DELTAS if len(asked["messages"]) > 1 else 0):
        await asyncio.sleep(SECONDS_A_DELTA)
        await response.write(delta)
    await response.write(event("content_block_stop", index=0))
    await response.write(event("message_delta", delta={"stop_reason": "end_turn"}, usage=USAGE) + event("message_stop"))
    return response


def serve(listener):
    app = web.Application()
    app.router.add_post("/v1/messages", answer)
    web.run_app(app, sock=listener, backlog=1024, print=None)


class Target:
    def __init__(self, url, process=None):
        self.url, self.process, parts = url, process, urlsplit(url)
        self._connection, self._path = http.client.HTTPConnection(parts.netloc), f"{parts.path}/v1/messages"

    def first_byte(self, content):
        """Milliseconds until the first of the reply's body."""
        began = time.perf_counter()
        self._connection.request("POST", self._path, content, HEADERS)
        response = self._connection.getresponse()
        first, waited = response.read(1), time.perf_counter() - began
        rest = response.read()
        assert response.status == 200, first + rest
        return waited * 1000

    def wait_until_ready(self):
        while self.process.poll() is None:
            with suppress(ConnectionError):
                return self.first_byte(body())
            self._connection.close()
            time.sleep(0.02)
        sys.exit(f"{self.process.args[0]} has exited.")

    async def many_streams(self):
        """Seconds until the last has ended."""
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=HEADERS) as session:

            async def read():
                async with session.post(f"{self.url}/v1/messages", data=body(3, stream=True)) as response:
                    assert (await response.read()).count(b"A few words.") == DELTAS

            began = time.perf_counter()
            await asyncio.gather(*(read() for _ in range(STREAMS)))
            return time.perf_counter() - began

    def cpu_milliseconds(self):
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6

    def peak_megabytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def start_ours(env, folder):
    command = [
        sys.executable,
        "-m",
        "otel_claude",
        "run",
        "--usd",
        "1000",
        "sh",
        "-c",
        "echo $ANTHROPIC_BASE_URL; exec cat",
    ]
    process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return Target(process.stdout.readline().strip(), process)


def start_litellm(env, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    model = {"model": f"anthropic/{MODEL}", "api_base": env["ANTHROPIC_BASE_URL"], "api_key": "sk-fake"}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": model}]}
    Path(folder, "config.yaml").write_text(json.dumps(config))
    command = [sys.argv[1], "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    key = f"sk-{'0123456789abcdef' * 3}"
    HEADERS["x-api-key"] = key
    env = env | {"LITELLM_MASTER_KEY": key, "LITELLM_LOG": "ERROR", "LITELLM_TELEMETRY": "False"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    process = subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return Target(f"http://127.0.0.1:{port}", process)


def show(label, figures, unit):
    print(f"{label:34}" + "".join(f"{figure:12.2f} {unit:3}" for figure in figures), flush=True)


def main():
    starters = {"otel-claude": start_ours} | ({"LiteLLM": start_litellm} if sys.argv[1:] else {})
    with ExitStack() as stack:
        listener, closed = (stack.enter_context(socket.socket()) for _ in range(2))
        for one in (listener, closed):
            one.bind(("127.0.0.1", 0))
        listener.listen(1024)
        multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
        direct, nowhere = (f"http://127.0.0.1:{one.getsockname()[1]}" for one in (listener, closed))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = {"PATH": "/usr/bin:/bin", "HOME": folder, "ANTHROPIC_BASE_URL": direct, "NO_PROXY": "127.0.0.1"}
        env |= {"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere, "AWS_EC2_METADATA_DISABLED": "true"}
        direct, targets, ready = Target(direct), [], []
        direct.first_byte(body())
        for start in starters.values():
            began = time.perf_counter()
            targets.append(target := start(env, folder))
            stack.enter_context(target.process)
            stack.callback(target.process.terminate)
            target.wait_until_ready()
            ready.append(time.perf_counter() - began)
        print(" " * 34 + "".join(f"{name:>16}" for name in starters))
        show("From its start to a first reply", ready, "s")
        show("  its CPU time", [one.cpu_milliseconds() / 1000 for one in targets], "s")
        for label, content in (
            ("Added to a small call", body()),
            ("Added after 200 messages", body(201)),
            ("Added to a stream's first chunk", body(stream=True)),
        ):
            before = [one.cpu_milliseconds() for one in targets]
            pairs = [[one.first_byte(content) - direct.first_byte(content) for one in targets] for _ in range(CALLS)]
            show(label, map(statistics.median, zip(*pairs, strict=True)), "ms")
            used = [one.cpu_milliseconds() - earlier for one, earlier in zip(targets, before, strict=True)]
            show("  its CPU time", [total / CALLS for total in used], "ms")
        alone = asyncio.run(direct.many_streams())
        show(
            f"Added to {STREAMS} streams of {alone:.1f} s",
            [asyncio.run(one.many_streams()) - alone for one in targets],
            "s",
        )
        show("Most memory", [one.peak_megabytes() for one in targets], "MB")


if __name__ == "__main__":
    main()
