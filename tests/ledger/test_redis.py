"""The ways in which people run Redis."""

import subprocess
from contextlib import closing, contextmanager

import pytest
import redis

import otel_claude
from otel_claude import Budget, StoreError, balance
from tests.servers import RedisServer
from tests.support import eventually, free_port

from .support import ALL, CALL, Relay, call, calls_until_refused, command

pytestmark = pytest.mark.slow


def test_redis_cluster(seen, fake, tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", str(free_port()), "--cluster-announce-ip", "127.0.0.1"
    with RedisServer(tmp_path, *options) as server:
        server.client.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
        eventually(lambda: server.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
        url = server.url.replace(":", "+cluster:", 1)
        seen.instrument(budgets=[ALL, Budget("each", usd=1, per="tenant")], store=url)
        assert calls_until_refused(fake, tenant="{other}") == 6
        assert seen.total("otel_claude_budget_spent", key="{other}") == pytest.approx(fake.usd)
        with otel_claude.run() as run:
            eventually(lambda: run.id in command("top", "--store", url))
        eventually(lambda: "No runs" in command("top", "--store", url))
        otel_claude.uninstrument()


def test_a_newer_redis_format_is_refused(redis_server):
    redis_server.client.set("{otel-claude}:format", 2)
    with pytest.raises(StoreError, match=r"format 2.*upgrade"):
        otel_claude.instrument(budgets=[ALL], store=redis_server.url)
    assert redis_server.client.dbsize() == 1


@pytest.mark.parametrize("query", ["?decode_responses=True", "/3?decode_responses=1&protocol=2", "?protocol=3"])
def test_the_applications_own_options_may_be_in_the_url(seen, fake, redis_server, query):
    seen.instrument(budgets=[Budget("each", usd=0.05, per="tenant")], store=redis_server.url + query)
    assert calls_until_refused(fake, tenant="acme") == 3
    assert seen.total("otel_claude_budget_spent", key="acme") == 3 * CALL
    assert ("db3" in redis_server.client.info("keyspace")) == query.startswith("/3")


@pytest.mark.parametrize("scheme", ["unix", "redis+unix", "redis+socket"])
def test_a_unix_socket(seen, fake, tmp_path_factory, scheme):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    with RedisServer(folder, "--unixsocket", str(folder / "r.sock")) as server:
        seen.instrument(budgets=[ALL], store=f"{scheme}://{folder}/r.sock?db=2")
        assert calls_until_refused(fake) == 6
        assert list(server.client.info("keyspace")) == ["db2"]
        otel_claude.uninstrument()


@pytest.mark.parametrize("url", ["unix://", "redis+sentinel://:hunter2@host", "redis://:hunter2@host:port"])
def test_a_bad_url_is_explained_and_not_quoted(url):
    with pytest.raises(ValueError, match="not a valid Redis URL, such as") as error:
        otel_claude.instrument(budgets=[ALL], store=url)
    assert "hunter2" not in str(error.value)


@contextmanager
def primary_and_replica(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    quick = "--repl-diskless-sync-delay", "0"
    with (
        RedisServer(tmp_path / "a", *quick) as primary,
        RedisServer(tmp_path / "b", *quick, "--replicaof", "127.0.0.1", str(primary.port)) as replica,
    ):
        eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
        yield primary, replica
        otel_claude.uninstrument()


def swap(primary, replica):
    eventually(lambda: replica.client.keys("*writer*"))
    replica.client.execute_command("REPLICAOF", "NO", "ONE")
    primary.client.execute_command("REPLICAOF", "127.0.0.1", replica.port)


def test_a_failover_that_leaves_the_old_connection_open_refuses_no_call(seen, fake, tmp_path):
    with primary_and_replica(tmp_path) as (primary, replica), closing(Relay(primary.port)) as endpoint:
        seen.instrument(budgets=[ALL], store=endpoint.url, on_store_error="refuse")
        call(fake)
        swap(primary, replica)
        endpoint.port = replica.port
        assert calls_until_refused(fake) == 5
        assert (balance("all").spent, seen.total("otel_claude_store_up")) == (pytest.approx(fake.usd), 1)


def test_sentinels_lead_to_the_primary_before_and_after_a_failover(seen, fake, tmp_path):
    port, config = free_port(), tmp_path / "sentinel.conf"
    with primary_and_replica(tmp_path) as (primary, replica):
        config.write_text(f"bind 127.0.0.1\nport {port}\ndir {tmp_path}\nrequirepass s3\n")
        process = subprocess.Popen(["redis-server", config, "--sentinel"], stdout=subprocess.DEVNULL)
        try:
            sentinel = redis.Redis("127.0.0.1", port, password="s3")
            eventually(lambda: answers(sentinel))
            sentinel.sentinel_monitor("main", "127.0.0.1", primary.port, 1)
            store = f"redis+sentinel://127.0.0.1:{port}/main/1?sentinel_password=s3"
            seen.instrument(budgets=[ALL], store=store, on_store_error="refuse")
            call(fake)
            assert list(primary.client.info("keyspace")) == ["db1"]
            replica.client = redis.Redis("127.0.0.1", replica.port, db=1)
            sentinel.sentinel_remove("main")
            swap(primary, replica)
            sentinel.sentinel_monitor("main", "127.0.0.1", replica.port, 1)
            assert calls_until_refused(fake) == 5
            assert (balance("all").spent, seen.total("otel_claude_store_up")) == (pytest.approx(fake.usd), 1)
        finally:
            process.kill()
            process.wait()


def answers(server):
    try:
        return server.ping()
    except redis.RedisError:
        return False
