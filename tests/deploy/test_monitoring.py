import contextlib
import json
import re
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml
from prometheus_client import generate_latest

import actfeed
from actfeed_cli.scrape import scrape
from tests.daemons import eventually, serve
from tests.deploy.tools import DEPLOY, output, program
from tests.support import write_store

RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/actfeed.json").read_text())
RUN = 'sweep "a" (1)'


@pytest.fixture(scope="module")
def busy(store, tmp_path_factory):
    """A daemon that has refused a call and failed one, and the steps of a run that it feeds."""
    damaged = shutil.copytree(store, tmp_path_factory.mktemp("damaged") / "acts.zarr")
    shutil.rmtree(damaged / "x/c")
    limited = write_store(damaged.with_name("limited.zarr"), keep="16MiB")
    with (
        serve({"acts": limited, "damaged": damaged}) as daemon,
        actfeed.Feed("acts", server=daemon.address, batch_size=96, name=RUN, follow=True) as feed,
    ):
        with pytest.raises(actfeed.Error):
            actfeed.Feed("absent", server=daemon.address)
        broken = actfeed.Feed("damaged", server=daemon.address, batch_size=96)
        with broken, pytest.raises(actfeed.Error):
            next(iter(broken))
        steps = feed.iter_steps()
        next(steps)
        yield daemon, steps


@pytest.fixture(scope="module")
def query(busy, tmp_path_factory):
    """Asks a Prometheus that has the shipped configuration, but scrapes only `busy`, and faster."""
    daemon, steps = busy
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path_factory.mktemp("monitoring") / "etc")
    config = folder / "prometheus.yml"
    config.write_text(config.read_text().replace("10s", "200ms"))
    (folder / "targets.yml").write_text(json.dumps([{"targets": [daemon.metrics_address]}]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--config.file={config}", f"--web.listen-address={address}", "--log.level=error"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def evaluate(expression, **options):
        form = urllib.parse.urlencode({"query": expression, **options})
        with opener.open(f"http://{address}/api/v1/query?{form}") as response:
            return json.load(response)["data"]["result"]

    def ask(expression):
        """As of a scrape that worked: a busy machine times some out, which hides every series."""
        next(steps)
        (scraped,) = eventually(lambda: evaluate("timestamp(up) and up == 1"), 60)
        return evaluate(expression, time=scraped["value"][1])

    def has_rates():
        with contextlib.suppress(OSError):
            return ask("count_over_time(actfeed_served_rows_total[1m]) >= 4")

    storage = f"--storage.tsdb.path={folder / 'data'}"
    with subprocess.Popen([program("prometheus"), *flags, storage]) as prometheus:
        try:
            eventually(has_rates, 60)
            yield ask
        finally:
            prometheus.kill()


def expand(expression, **chosen):
    """Fill in the variables as Grafana does, with "All" for those that are not chosen."""
    for variable in DASHBOARD["templating"]["list"][1:]:
        name = variable["name"]
        expression = expression.replace(f"${name}", chosen.get(name, variable["allValue"]))
    return expression.replace("$__rate_interval", "1m")


def test_every_dashboard_query_returns_data_with_the_labels_of_its_legend(query):
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            # Without its fallback, so that a misspelt name cannot hide behind a 0.
            expression = target["expr"].removesuffix(" or vector(0)")
            for chosen in ({}, {"store": "acts", "run": "sweep.*"}):
                found = query(expand(expression, **chosen))
                assert found, f"{panel['title']}: {expression}"
                assert any(series["value"][1] != "NaN" for series in found), expression
                legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
                assert legend <= found[0]["metric"].keys(), expression


def test_every_dashboard_variable_has_values(query, busy):
    values = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values[label] = {found["metric"][label] for found in query(expand(series))}
    assert values == {
        "instance": {busy[0].metrics_address},
        "store": {"acts", "damaged"},
        "run": {RUN, "(unnamed)"},
    }


def test_the_alerts_match_the_series_of_a_real_daemon(query):
    for rule in RULES:
        # With thresholds that anything passes, a rule is empty only if its series do not join up.
        always = re.sub(r"(>|==) ", "> -1 - ", rule["expr"]).replace("+ 200e6", "")
        assert any("instance" in found["metric"] for found in query(always)), rule["alert"]


def test_a_real_missing_chunk_fires_its_alert_and_no_other(query):
    firing = [each["metric"] for each in eventually(lambda: query('ALERTS{alertstate="firing"}'))]
    assert [(a["alertname"], a["store"]) for a in firing] == [("ActfeedChecksumFailure", "damaged")]


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    output("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    tests = DEPLOY / "prometheus/alerts_test.yml"
    assert "SUCCESS" in output("promtool", "test", "rules", tests)
    assert all(f"alertname: {rule['alert']}" in tests.read_text() for rule in RULES)


def test_the_metrics_follow_prometheus_conventions(busy):
    text = generate_latest(busy[0].metrics.registry).decode()
    assert output("promtool", "check", "metrics", stdin=text) == ""


def test_the_manual_lists_exactly_the_metrics_that_exist(busy):
    names = {name for name, _ in scrape(busy[0].metrics_address).values if "actfeed" in name}
    manual = (DEPLOY.parent / "docs/metrics.md").read_text()
    listed = set(re.findall(r"^\| `(actfeed_\w+)`", manual, re.M))
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in names} == listed
