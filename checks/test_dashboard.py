"""The monitoring files, without a server."""

import json
import os
import shutil

import pytest
import yaml

from checks.manifests import render
from checks.programs import ROOT, program, run
from dashboards.generate import files

FOLDER = ROOT / "dashboards"


def test_the_generated_files_are_current():
    for name, text in files().items():
        assert (FOLDER / name).read_text() == text, "run `python -m dashboards.generate`"


def test_kubernetes_gets_the_same_dashboard_and_alerts():
    documents = render(FOLDER)
    assert documents["PrometheusRule"]["spec"] == yaml.safe_load((FOLDER / "alerts.yaml").read_text())
    assert documents["ConfigMap"]["metadata"]["labels"] == {"grafana_dashboard": "1"}
    assert documents["ConfigMap"]["data"] == {"lapstrake.json": (FOLDER / "lapstrake.json").read_text()}


def test_every_alert_fires_when_it_should():
    cases = ROOT / "checks/alert_cases.yaml"
    run(program("promtool"), "test", "rules", cases)
    (group,) = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    tests = [test for case in yaml.safe_load(cases.read_text())["tests"] for test in case["alert_rule_test"]]
    assert {test["alertname"] for test in tests if "exp_alerts" in test} == {rule["alert"] for rule in group["rules"]}


def test_promtool_accepts_the_config(tmp_path):
    for name in ("prometheus.yaml", "alerts.yaml"):
        shutil.copy(FOLDER / name, tmp_path)
    (tmp_path / "api_key").write_text("key")
    assert "rules found" in run(program("promtool"), "check", "config", tmp_path / "prometheus.yaml")


@pytest.mark.parametrize(("key", "written"), [("secret", "secret"), ("", "none")])
def test_compose_reads_its_file(key, written):
    command = program("docker-compose"), "--file", FOLDER / "compose.yaml", "config", "--format=json"
    project = json.loads(run(*command, env=os.environ | {"LAPSTRAKE_API_KEY": key}))
    assert project["configs"]["api_key"]["content"] == written
    mounts = [volume for service in project["services"].values() for volume in service["volumes"]]
    sources = [volume["source"] for volume in mounts if volume["type"] == "bind"]
    assert sources and all(map(os.path.exists, sources))
