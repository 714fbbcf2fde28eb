"""mini-swe-agent, unchanged. It has no adapter, and states each command's exit status only in its result."""

import pytest

from otel_claude.testing import Call
from tests.support import MODEL

from .table import require

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("results", ["JSON", "tags"])
def test_its_failure_rate_is_true(results, seen, serve, monkeypatch, tmp_path):
    require("minisweagent")
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    commands = ["ls", "cat missing", "echo Error: none", "false", "no_such_command", "echo exit code 1", "exit 3"]
    script = [Call("bash", {"command": one}) for one in (*commands, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    api, url = serve(script)
    config = get_config_from_spec("mini.yaml" if results == "JSON" else "default.yaml")
    model = LitellmModel(
        model_name=f"anthropic/{MODEL}",
        model_kwargs={"api_base": url},
        cost_tracking="ignore_errors",
        observation_template=config["model"]["observation_template"],
    )
    agent = DefaultAgent(model, LocalEnvironment(cwd=str(tmp_path)), system_template="Work.", instance_template="Go.")

    agent.run()

    assert (seen.tool_calls(outcome="error"), seen.tool_calls(outcome="ok")) == (4, 3)
    assert seen.cost() == pytest.approx(api.usd)
