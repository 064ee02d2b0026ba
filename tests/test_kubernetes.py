"""The pod in deploy/, played by a process with its arguments, variables, probes and signal."""

import os
import sys
from pathlib import Path

import pytest
import yaml

from completiond.settings import Settings
from tests.support.servers import ROOT, Client, run_process, wait_for
from tests.support.wire import events


def manifest(name):
    return yaml.safe_load((ROOT / "deploy" / f"{name}.yaml").read_text())


TEMPLATE = manifest("statefulset")["spec"]["template"]
SCRAPING = TEMPLATE["metadata"]["annotations"]
(CONTAINER,) = TEMPLATE["spec"]["containers"]
PROBES = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]


def test_the_service_the_probes_and_the_scraper_name_the_servers_port():
    (port,) = CONTAINER["ports"]
    service = manifest("service")["spec"]
    assert service["selector"] == TEMPLATE["metadata"]["labels"]
    assert {service["ports"][0]["targetPort"], *(each["port"] for each in PROBES)} == {port["name"]}
    assert port["containerPort"] == int(SCRAPING["prometheus.io/port"]) == Settings().port


def test_the_pod_is_not_killed_before_the_server_gives_up_on_its_streams():
    flags = dict(word.split("=") for word in CONTAINER["args"] if "=" in word)
    needed = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + int(flags["--shutdown-grace"])
    assert TEMPLATE["spec"]["terminationGracePeriodSeconds"] >= needed + 10


@pytest.mark.slow
def test_the_life_of_the_container():
    references = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in CONTAINER["env"]}
    env = {name: "k" for name, secret in references.items() if not secret.get("optional")}
    env |= {"PORT": "0", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sh", "docker/entrypoint.sh", *CONTAINER["args"]]
    with (
        run_process(command, env, key="k", ready=False) as server,
        Client(server.url).http as kubelet,
    ):

        def probed():
            return {kubelet.get(probe["path"]).status_code for probe in PROBES}

        assert probed() == {503}
        wait_for(lambda: probed() == {200}, 300)
        assert "completiond_" in kubelet.get(SCRAPING["prometheus.io/path"]).text
        body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True, "stream": True}
        assert kubelet.post("/v1/completions", json=body).status_code == 401
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            server.process.terminate()
            wait_for(lambda: server.health() == "draining")
            stream.read()
        *_, last, end = events(stream)
        assert (last["choices"][0]["finish_reason"], end) == ("length", "[DONE]")
        assert server.process.wait(30) == 0
