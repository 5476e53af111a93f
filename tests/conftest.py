import logging
import os
import signal
import sys

import pytest

from tailstop.coding_clis import CLIS

pytest_plugins = [
    "tests.support.clickhouse",
    "tests.support.collector",
    "tests.support.gateway",
    "tests.support.pipeline",
    "tests.support.postgres",
    "tests.support.provider",
    "tests.support.receiver",
]

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
}
DUMMY_KEYS = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    # Under nohup or in the background these are ignored, and the processes that tests signal would inherit that.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("TAILSTOP_", "OTEL_")):
                patch.delenv(name)
        for name, value in {**NO_TELEMETRY, **dict.fromkeys(DUMMY_KEYS, "dummy")}.items():
            patch.setenv(name, value)
        patch.setenv("TAILSTOP_RAISE_FAULTS", "1")
        patch.setenv("TAILSTOP_PATIENCE_SECONDS", "10")  # so that a busy machine is not taken for an outage
        patch.setenv("TAILSTOP_HOME", str(tmp_path_factory.mktemp("home")))
        for cli in CLIS:  # so that no test looks at the user's own sessions
            patch.setenv(cli.folder_variable, str(tmp_path_factory.mktemp(cli.name)))
        yield


@pytest.fixture(autouse=True)
def main_module():
    """Streamlit's AppTest leaves its script as `__main__`, which a spawned process would then run."""
    before = sys.modules["__main__"]
    yield
    sys.modules["__main__"] = before


@pytest.fixture(autouse=True)
def warnings_are_logged():
    """A command or a server that an earlier test ran in this process may have raised the level."""
    logging.getLogger("tailstop").setLevel(logging.WARNING)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home that this test and its child processes use."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("TAILSTOP_HOME", str(folder))
    return folder
