"""The alerts, the dashboard and their pages agree with what the gateway exports."""

import asyncio
import json
import math
import os
import re
import socket
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from gateway.store.admission import MAX_UNFINISHED
from gateway.store.retention import MAX_DEAD_LETTERS
from gateway.telemetry.metrics import AgentMetrics, Metrics
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "deploy/prometheus/alerts.yml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def exported():
    metrics = Metrics()
    AgentMetrics(metrics, "a")
    metrics.broken.labels("a")
    return list(metrics.registry.collect())


def test_every_name_and_label_value_in_a_rule_or_panel_is_exported():
    samples = [sample for family in exported() for sample in family.samples]
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    text = "\n".join([*QUERIES, *variables, *(rule["expr"] for rule in ALERTS.values())])
    selectors = re.findall(r"((?:buzz|process)_\w+)(\{.*?\})?", text)
    assert len(selectors) > len(QUERIES)
    for name, matchers in selectors:
        series = [sample.labels for sample in samples if sample.name == name]
        assert series, name
        for label, values in re.findall(r'(\w+)[=!]~?"(.*?)"', matchers):
            if label != "job":
                wanted = set(values.replace("$agent", "a").split("|"))
                assert wanted <= {labels.get(label) for labels in series}, (name, label)


def test_every_alert_has_a_severity_and_its_own_runbook_entry():
    entries = re.findall(r"^## (\w+)$", (ROOT / "docs/reference/runbook.md").read_text(), re.M)
    assert entries == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["labels"]["severity"] in ("critical", "warning")
        assert rule["annotations"]["runbook"] == f"docs/reference/runbook.md#{name.lower()}"


def test_every_alert_has_a_firing_and_a_quiet_case():
    tests = yaml.safe_load(RULES_FILE.with_name("alerts.test.yml").read_text())["tests"]
    cases = {
        (case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]
    }
    assert cases == {(name, fires) for name in ALERTS for fires in (True, False)}


@pytest.mark.parametrize(
    ("alert", "limit"),
    [("BuzzGatewayInboxFull", MAX_UNFINISHED), ("BuzzGatewayDeadLettersFull", MAX_DEAD_LETTERS)],
)
def test_an_alert_fires_at_nine_tenths_of_the_stores_limit(alert, limit):
    assert ALERTS[alert]["expr"].endswith(f">= {limit * 9 // 10}")


def test_the_manual_lists_every_metric_with_its_type_and_labels():
    page = (ROOT / "docs/reference/monitoring.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|(.*?)\|", page, re.M)
    listed = {name: (kind, set(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows}
    assert listed == {
        family.name.removeprefix("buzz_gateway_") + ("_total" if family.type == "counter" else ""): (
            family.type,
            set(family.samples[0].labels) - {"agent", "le"},
        )
        for family in exported()
        if family.name.startswith("buzz_gateway_")
    }


@pytest.fixture
def prometheus(tmp_path):
    """Returns a function that starts one on a gateway's port, and returns its API's address."""
    started = []

    def start(port):
        config = yaml.safe_load(RULES_FILE.with_name("prometheus.yml").read_text())
        config |= {"global": {"scrape_interval": "250ms", "evaluation_interval": "1s"}}
        config["rule_files"] = [str(RULES_FILE)]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{port}"]}]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        options = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address={address}",
        ]
        started.append(subprocess.Popen(["prometheus", *options], cwd=tmp_path))
        return f"http://{address}/api/v1"

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.skipif(not os.environ.get("CHECK_DEPLOY"), reason="`make check-deploy` runs it, with Prometheus")
async def test_a_real_prometheus_has_data_for_every_panel_and_alerts_on_an_auth_error(chat, prometheus):
    gateway = await chat.start(process=True)
    api = prometheus(gateway.logs("listening")[0]["port"])
    async with aiohttp.ClientSession() as http:

        async def values(query):
            query = query.replace("$agent", ".+").replace("$__rate_interval", "1m")
            try:
                response = await http.get(f"{api}/query", params={"query": query})
            except aiohttp.ClientConnectionError:
                return []
            assert response.status in (200, 503), await response.text()
            results = (await response.json())["data"]["result"] if response.ok else []
            return [float(result["value"][1]) for result in results]

        await until(lambda: values("buzz_gateway_relay_connected == 1"), 60, 0.2)
        await chat.answer(chat.say("[[usage 100 0.5]]"))
        await chat.notice(chat.say("[[error auth]]"))
        await until(
            lambda: values('ALERTS{alertname="BuzzGatewayAgentRejected", alertstate="firing"}'), 30, 0.2
        )

        assert await values('count(ALERTS{alertstate="firing"})') == [1]
        for query in QUERIES:
            found = await values(query)
            assert found, query
            assert all(map(math.isfinite, found)), query

    scrape = (await gateway.scrape()).encode()
    lint = await asyncio.to_thread(subprocess.run, ["promtool", "check", "metrics"], input=scrape)
    assert lint.returncode == 0
