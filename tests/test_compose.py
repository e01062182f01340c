"""The real Dockerfile and compose file, with a client killed and another's network cut."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import docker
import pytest
from support import ROOT, assert_each_round_once, count_rounds, rounds_of, summary_of, wait_until


@pytest.fixture
def engine():
    try:
        client = docker.from_env(timeout=120)
        client.ping()
    except (docker.errors.DockerException, OSError):
        pytest.skip("no Docker engine answers")
    return client


@pytest.fixture
def project(engine, tmp_path):
    name = f"fedsieve-test-{secrets.token_hex(4)}"
    environment = os.environ | {"FEDSIEVE_RESULTS": str(tmp_path / "results")}
    # Docker passes an office's proxy on to every container. Nothing listens at this one.
    config = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker")).absolute()
    office = {"proxies": {"default": {"httpProxy": "http://127.0.0.1:9"}}}
    office["cliPluginsExtraDirs"] = [str(config / "cli-plugins")]
    (tmp_path / "config.json").write_text(json.dumps(office))

    def compose(*arguments):
        command = ["docker", "compose", "--project-name", name, *arguments]
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=1200)

    try:
        compose("build")
        environment["DOCKER_CONFIG"] = str(tmp_path)
        compose("up", "--detach")
        yield name
    finally:
        compose("down", "--volumes", "--timeout", "5")


def test_the_demo_survives_a_killed_client_and_a_cut_network(engine, project, tmp_path):
    results, network = tmp_path / "results", engine.networks.get(f"{project}_default")
    server, killed, cut = (
        engine.containers.get(f"{project}-{name}-1") for name in ("server", "client-1", "client-2")
    )

    def healthy(container):
        container.reload()
        return container.health == "healthy"

    wait_until(lambda: healthy(server) and healthy(killed))
    assert killed.exec_run("id -u").output == b"1000\n"
    assert killed.exec_run("printenv http_proxy").output == b"http://127.0.0.1:9\n"
    assert killed.exec_run("python -c 'import opacus'").exit_code == 0
    assert [mount["Name"] for mount in killed.attrs["Mounts"]] == [f"{project}_client-1"]

    wait_until(lambda: count_rounds(results) > 50)
    killed.kill()
    wait_until(lambda: "client-1" not in rounds_of(results)[-1]["deviations"])
    killed.start()
    network.disconnect(cut)
    wait_until(lambda: "client-2" not in rounds_of(results)[-1]["deviations"])
    network.connect(cut)

    server.stop()  # SIGTERM
    assert server.wait()["StatusCode"] == 143
    server.start()

    assert server.wait(timeout=600)["StatusCode"] == 0, server.logs().decode()
    assert summary_of(results)["verdict"] == "passed"
    assert_each_round_once(results, summary_of(results)["settings"]["rounds"])
    assert {"client-1", "client-2"} <= set(rounds_of(results)[-1]["deviations"])
    assert [client.wait(timeout=60)["StatusCode"] for client in (killed, cut)] == [0, 0]
