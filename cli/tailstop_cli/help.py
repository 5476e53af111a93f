"""The commands by job, for `--help`. Each example stands for the command that it runs."""

import inspect

import click

SECTIONS = {
    "Start": [
        "demo",
        "up --host 0.0.0.0",
        "connect claude --write",
        "import ~/.claude/projects",
        "doctor",
    ],
    "Guard a program": [
        "run --max-usd 5 -- python job.py",
        "instrument -- uvicorn app:app",
        "mcp --task research -- python server.py",
        "drill",
        "hook claude",
    ],
    "Find and explain costly runs": [
        "report --since 7d",
        "runs --task refund --order -cost_usd",
        "show job-17 --search refund",
        "spend --task refund --since 7d",
        "explain --since 7d",
        "compare release=v2 release=v1 --task refund",
        "problems",
        "problems mute 3fa9c1d07b22 --for 8h",
        "problems resolve 3fa9c1d07b22",
        "problems reopen 3fa9c1d07b22",
    ],
    "Stop runs, and let them go on": [
        'kill job-17 --reason "it is looping"',
        "resume job-17 --max-usd 2",
        "pause --label customer=acme --until 08:00",
        "pauses",
        "unpause pause-5f2c91ab",
        "approvals",
        "approve ID",
        'deny ID --reason "not this customer"',
    ],
    "Set limits and alerts": [
        "rules backtest --since 7d",
        "rules check",
        "rules suggest --false-kills 1%",
        "budgets use",
        "budgets import budgets.csv --write",
        "webhooks test oncall",
        "webhooks secret",
        "webhooks log --limit 10",
        "webhooks retry ID",
        "webhooks cancel ID",
    ],
    "Work on stored data": [
        'sql "SELECT task, sum(cost_usd) FROM runs GROUP BY task"',
        "export runs.parquet --since 30d",
        "reprice --model gpt-4.1 --dry-run",
        "delete --label user=42",
        "backup tailstop.tar",
    ],
    "Serve a team": [
        "tokens add ana --role reader --expires 90d",
        "tokens list",
        "tokens revoke ana",
        "collector --port 4318",
        "gateway --port 4319",
        "move",
    ],
}


def example_of(*path: str) -> str | None:
    """A group has the example of its first command."""
    examples = (example for section in SECTIONS.values() for example in section)
    return next((f"tailstop {one}" for one in examples if tuple(one.split()[: len(path)]) == path), None)


def add_examples(command: click.Command, *path: str) -> None:
    if example := example_of(*path):
        command.epilog = f"\b\nExample:\n  {example}"
    for name, inner in getattr(command, "commands", {}).items():
        add_examples(inner, *path, name)


def list_by_job(group: click.Group, ctx: click.Context, formatter: click.HelpFormatter) -> None:
    for title, examples in SECTIONS.items():
        names = dict.fromkeys(example.split()[0] for example in examples)
        commands = [(name, group.get_command(ctx, name)) for name in names]
        with formatter.section(title):
            formatter.write_dl([(f"{name:10}", _summary(command)) for name, command in commands if command])


def _summary(command: click.Command) -> str:
    """The whole first sentence, which click would cut short."""
    return " ".join(inspect.cleandoc(command.help or "").split("\n\n")[0].split()).partition(". ")[0].rstrip(".") + "."
