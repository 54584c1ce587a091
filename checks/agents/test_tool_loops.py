"""Real clients, unmodified, each finish a tool loop in a network namespace that has only loopback.

docs/contributing.md says how to install those that CI does not run.
"""

import json
import os
import sys

import pytest

from checks.agents import clients
from checks.programs import missing, program
from checks.sealed import run_sealed

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
SDKS = ["openai chat", "openai responses", "anthropic messages"]
FRAMEWORKS = [name for name in clients.LOOPS if name not in (*SDKS, "codex responses")]
# Without these, the frameworks would call their makers.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


def run_loops(python, names, home, environment=()):
    """Returns each client's answers, and the path, the status and whether it streamed, of each request."""
    command = [sys.executable, "-m", "checks.agents.stage", python, "-P", clients.__file__, *names]
    sealed = run_sealed(command, home, environment)
    assert (sealed["requests"], sealed["other_attempts"]) == ([], 0)
    stage = json.loads(sealed["output"].splitlines()[-1])
    return json.loads(stage["output"].splitlines()[-1]), stage["requests"]


def assert_both_ways(names, answers, requests):
    assert answers == {name: ["High tide is at noon."] * 2 for name in names}
    ways = (False, False, True, True)
    assert requests == [[PATHS[name.split()[1]], 200, is_stream] for name in names for is_stream in ways]


def test_the_openai_and_anthropic_sdks(tmp_path):
    assert_both_ways(SDKS, *run_loops(sys.executable, SDKS, tmp_path))


@pytest.mark.exhaustive
def test_the_agent_frameworks(tmp_path):
    python = os.environ.get("LAPSTRAKE_AGENTS_PYTHON") or missing("LAPSTRAKE_AGENTS_PYTHON is not set")
    assert_both_ways(FRAMEWORKS, *run_loops(python, FRAMEWORKS, tmp_path, QUIET))


@pytest.mark.exhaustive
def test_codex(tmp_path):
    answers, requests = run_loops(sys.executable, ["codex responses"], tmp_path, {"CODEX": program("codex")})
    (answer,) = answers["codex responses"]
    assert answer.startswith("High tide is at") and "noon" in answer
    assert [each for each in requests if each[0] != "/v1/models"] == [[PATHS["responses"], 200, True]] * 2
