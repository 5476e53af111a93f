import os
import subprocess

from tests.sdk.harness import ROOT
from tests.support import needs


def test_crewai_in_its_own_environment(tmp_path):
    """CrewAI pins an older `openai`. CREWAI_PYTHON names a Python that has it, this project, aiohttp and pytest."""
    python = needs.program(os.environ.get("CREWAI_PYTHON", "a Python with CrewAI, named by CREWAI_PYTHON"))
    quiet = {"CREWAI_DISABLE_VERSION_CHECK": "true", "CREWAI_DISABLE_TRACKING": "true", "HOME": str(tmp_path)}
    options = [
        "-q",
        "--timeout=60",
        "--confcutdir=tests/sdk",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'cases'}",
    ]
    command = [python, "-m", "pytest", *options, "tests/sdk/crewai_cases.py"]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, **quiet}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
