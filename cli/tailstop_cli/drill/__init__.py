"""An impossible task with a tiny allowance, to prove that the breaker works on this set-up."""

MODEL = "gpt-4.1-nano"
ALLOWED_STEPS = 4
LONGEST_SECONDS = 60
RETRYING, HANGING = "retrying", "hanging"
