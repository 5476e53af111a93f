# The demo's own file. The built-in loop rules are on, as they are everywhere.
capture_content: true
budgets:
  - {name: per-job, per: run, max_usd: 0.50}
  - {name: release-daily, per: release, every: day, max_usd: 50, then: alert}
rules:
  - {name: fan-out, when: "depth > 4 or agents > 25", then: kill}
  - {name: far-in-the-tail, when: "steps > 1.5 * p99(steps)", then: kill, shadow: true}
  - {name: loops-rising, over: 15m, when: "loop_rate > 0.05 and runs >= 10", then: alert}
