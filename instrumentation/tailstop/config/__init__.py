"""Reading and saving what users configure: `tailstop.yaml` and sheets of budgets."""
