"""For testing an agent and its rules. The pytest fixtures are in `plugin.py`."""

from tailstop.testing.model import ScriptedModel, ScriptedReply
from tailstop.testing.rules import judge, step, tool_call

__all__ = ["ScriptedModel", "ScriptedReply", "judge", "step", "tool_call"]
