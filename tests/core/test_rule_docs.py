from pathlib import Path

from tailstop.core.loop_signs import SIGNS, LoopSettings
from tailstop.core.rules import LOOP_LEVELS, RUN_FACTS, WINDOW_FACTS, Rule

PAGE = (Path(__file__).parents[2] / "docs" / "rules.md").read_text(encoding="utf-8")


def test_every_fact_and_setting_is_documented():
    for name, meaning in [*RUN_FACTS.items(), *WINDOW_FACTS.items()]:
        assert f"| `{name}` | {meaning} |" in PAGE
    for name, sign in SIGNS.items():
        assert f"| `{name}` | {sign.meaning} |" in PAGE
    for levels in LOOP_LEVELS:
        assert "| " + " | ".join(f"`{level}`" if level else "-" for level in levels) + " |" in PAGE
    assert all(f"`{key}`" in PAGE for key in Rule.__struct_encode_fields__)
    assert all(f"{key}:" in PAGE for key in LoopSettings.__struct_fields__)
