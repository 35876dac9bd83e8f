"""The Compose files, the unit and the chart give the gateway settings that it knows, and time to stop."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from gateway.config.catalogue import BY_VARIABLE
from gateway.service.process import _STOP_SECONDS

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
LONGEST_STOP = float(BY_VARIABLE["BUZZ_GATEWAY_STOP_GRACE"].default) + _STOP_SECONDS

needs_helm = pytest.mark.skipif(not os.environ.get("CHECK_DEPLOY"), reason="`make check-deploy` runs it")


def test_every_variable_in_a_deployment_file_is_a_setting():
    shipped = [path for path in DEPLOY.rglob("*") if path.is_file() and "agents" not in path.parts]
    files = [path for path in shipped if path.name != "gateway.env"] + [ROOT / "Dockerfile"]
    names = {name for path in files for name in re.findall(r"\bBUZZ_[A-Z_]+", path.read_text())}
    assert "BUZZ_GATEWAY_WORKER_USER" in names
    assert names <= BY_VARIABLE.keys()


def test_compose_and_systemd_wait_longer_than_a_stop_can_take():
    service = yaml.safe_load((DEPLOY / "compose/compose.yml").read_text())["services"]["gateway"]
    unit = (DEPLOY / "systemd/buzz-gateway.service").read_text()
    assert int(service["stop_grace_period"].removesuffix("s")) > LONGEST_STOP
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]) > LONGEST_STOP


def render(*values):
    values = [
        "image.repository=example.com/gateway",
        "relay.url=wss://buzz.example.com",
        "agentsSecret=a",
        *values,
    ]
    command = ["helm", "template", DEPLOY / "helm/buzz-gateway", "--set", ",".join(values)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return {document["kind"]: document["spec"] for document in yaml.safe_load_all(done.stdout)}


def pod_of(objects):
    pod = objects["Deployment"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {variable["name"]: variable["value"] for variable in container["env"]}


@needs_helm
def test_the_default_pod_has_a_volume_to_itself_and_no_privilege():
    objects = render("env.BUZZ_GATEWAY_DAILY_TOKENS=5000000", "prometheusRule.enabled=true")
    pod, container, env = pod_of(objects)
    assert objects["Deployment"]["strategy"] == {"type": "Recreate"}
    assert "PersistentVolumeClaim" in objects
    assert pod["securityContext"]["runAsNonRoot"] is True
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert pod["terminationGracePeriodSeconds"] > LONGEST_STOP
    assert {"BUZZ_GATEWAY_WORKER_USER", "BUZZ_GATEWAY_SANDBOX"}.isdisjoint(env)
    assert env["BUZZ_GATEWAY_DAILY_TOKENS"] == "5000000"
    assert objects["PrometheusRule"] == yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())


@needs_helm
def test_the_sandbox_changes_nothing_in_the_pod_but_its_variable():
    pod, container, _ = pod_of(render("sandbox=true"))
    container["env"].remove({"name": "BUZZ_GATEWAY_SANDBOX", "value": "on"})
    assert pod == pod_of(render())[0]


@needs_helm
def test_a_worker_user_brings_three_capabilities():
    pod, container, env = pod_of(render("workerUser=true"))
    assert container["securityContext"]["capabilities"] == {
        "drop": ["ALL"],
        "add": ["SETUID", "SETGID", "KILL"],
    }
    assert (pod["securityContext"]["runAsUser"], env["BUZZ_GATEWAY_WORKER_USER"]) == (0, "worker")


@needs_helm
def test_replicas_need_postgresql_whose_address_comes_as_a_file():
    with pytest.raises(ValueError, match="Set databaseSecret"):
        render("replicas=3")
    objects = render("replicas=3", "databaseSecret=db")
    _, container, env = pod_of(objects)
    assert "PersistentVolumeClaim" not in objects
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    assert str(Path(env["BUZZ_GATEWAY_DATABASE_URL_FILE"]).parent) in mounts


@needs_helm
def test_the_console_is_on_the_gateways_store_and_its_token_stays_out_of_the_log_and_the_gateway():
    objects = render("console.enabled=true", "console.tokenSecret=login", "databaseSecret=db")
    gateway, console = objects["Deployment"]["template"]["spec"]["containers"]
    theirs, its = ({each["name"]: each.get("value") for each in it["env"]} for it in (gateway, console))

    assert (console["args"], "ports" in console) == (["console", "--no-link"], False)
    assert its.items() - theirs.items() == {("BUZZ_GATEWAY_CONSOLE_TOKEN", None)}
    assert "BUZZ_GATEWAY_DATABASE_URL_FILE" in its
