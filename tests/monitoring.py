"""A real Prometheus and Alertmanager on loopback, started from the configuration that we ship."""

import json
import re
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml

from .support import ROOT, eventually, free_port, missing

DEPLOY = ROOT / "deploy"
ROLLUPS = DEPLOY / "prometheus/rollups.yml"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "dashboards/json").glob("*.json"))}
_opener = build_opener(ProxyHandler({}))


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or missing(names[0])


def load(path):
    return yaml.safe_load(path.read_text())


def fetch(url, form=None):
    with _opener.open(url, form and urlencode(form).encode(), timeout=30) as response:
        return response.read().decode()


def try_fetch(url):
    """`None` while nothing answers."""
    try:
        return fetch(url)
    except OSError:
        return None


@contextmanager
def server(command, folder):
    address, log = f"127.0.0.1:{free_port()}", folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen([*command, f"--web.listen-address={address}"], stdout=output, stderr=output)
    try:
        eventually(lambda: process.poll() is not None or try_fetch(f"http://{address}/-/ready"), timeout=60)
        assert process.poll() is None, log.read_text()
        yield address
    finally:
        process.kill()
        process.wait()


class Prometheus:
    def __init__(self, address):
        self.url = f"http://{address}"

    def api(self, path, **form):
        try:
            return json.loads(fetch(f"{self.url}/api/v1/{path}", form))["data"]
        except HTTPError as error:
            raise AssertionError(f"{error.read().decode()} for {form}") from None

    def query(self, expression, **form):
        """(labels, value) for each series."""
        found = self.api("query", query=expression, **form)["result"]
        return [(one["metric"], float(one["value"][1])) for one in found]

    def wait_for_scrapes(self):
        """Until each target has had a scrape that began after now."""
        began = time.time()
        eventually(lambda: self.query(f"min(timestamp(up) * up) > {began}"), timeout=60)


def filters(dashboard):
    return [one for one in DASHBOARDS[dashboard]["templating"]["list"] if one.get("includeAll")]


def interpolate(query, chosen, range_seconds, step):
    """As Grafana fills in a query. A filter that is not chosen is All."""
    values = {"__range": f"{range_seconds}s", "__range_s": f"{range_seconds}", "__interval": f"{step}s"}
    values["__interval_ms"] = f"{step}000"
    values |= {one["name"]: one["allValue"] for name in DASHBOARDS for one in filters(name)}
    for name, text in chosen.items():
        values[name] = re.sub(r"[\\$^*{}\[\]+?.()|]", r"\\\g<0>", text).replace("\\", "\\\\").replace('"', '\\"')
    return re.sub(r"\$([a-z_]+)", lambda found: values[found[1]], query)


@contextmanager
def prometheus(folder, targets, alertmanager=None):
    """`targets` are (job, port). Addresses and intervals are changed, and without `alertmanager` no rule runs."""
    folder = shutil.copytree(DEPLOY / "prometheus", folder / "prometheus")
    config = load(folder / "prometheus.yml")
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [alertmanager]
    if alertmanager is None:
        del config["alerting"], config["rule_files"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    listed = [{"targets": [f"127.0.0.1:{port}"], "labels": {"job": job}} for job, port in targets]
    (folder / "targets.yml").write_text(yaml.safe_dump(listed))
    options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    options += ["--enable-feature=exemplar-storage", "--rules.alert.resend-delay=1s"]
    with server([program("prometheus"), *options], folder) as address:
        yield Prometheus(address)


@contextmanager
def replayed(folder, scrapes):
    """A Prometheus that has these past scrapes, each a time, labels and a registry's samples, and their rollups."""

    def promtool(*arguments):
        subprocess.run([program("promtool"), "tsdb", "create-blocks-from", *arguments], check=True, capture_output=True)

    with (folder / "scrapes").open("w", encoding="utf-8") as file:
        for at, target, samples in scrapes:
            for sample in samples:
                pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in (sample.labels | target).items())
                print(f"{sample.name}{{{','.join(pairs)}}} {sample.value} {at}", file=file)
        print("# EOF", file=file)
    promtool("openmetrics", folder / "scrapes", folder / "data")
    (folder / "empty.yml").touch()
    command = [program("prometheus"), f"--config.file={folder}/empty.yml", f"--storage.tsdb.path={folder}/data"]
    with server(command, folder) as address:
        span = f"--start={scrapes[0][0]}", f"--end={scrapes[-1][0]}"
        promtool("rules", *span, f"--url=http://{address}", f"--output-dir={folder}/data", ROLLUPS)
    with server(command, folder) as address:
        yield Prometheus(address)


@contextmanager
def alertmanager(folder):
    """Gives its address, and the list of alerts that its webhook has been sent."""
    executable, delivered = program("prometheus-alertmanager", "alertmanager"), []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            delivered.extend(json.loads(self.rfile.read(int(self.headers["content-length"])))["alerts"])
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    (folder := folder / "alertmanager").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as hook:
        threading.Thread(target=hook.serve_forever, args=(0.02,), daemon=True).start()
        config = load(DEPLOY / "alertmanager.yml")
        config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
        config["receivers"][0]["webhook_configs"] = [{"url": f"http://127.0.0.1:{hook.server_port}"}]
        (folder / "config.yml").write_text(yaml.safe_dump(config))
        options = [f"--config.file={folder}/config.yml", f"--storage.path={folder}", "--cluster.listen-address="]
        try:
            with server([executable, *options], folder) as address:
                yield address, delivered
        finally:
            hook.shutdown()


def promtool_test(folder, cases, rule_files=(), evaluation_interval="1m"):
    """Run `promtool test rules` on series with a point a minute."""
    tests = [{"interval": "1m", **case} for case in cases]
    suite = {"rule_files": list(map(str, rule_files)), "evaluation_interval": evaluation_interval, "tests": tests}
    (folder / "suite.yml").write_text(yaml.safe_dump(suite))
    done = subprocess.run([program("promtool"), "test", "rules", folder / "suite.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
