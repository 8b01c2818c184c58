"""The worlds that the recipes act in: the contract of a task, and a file for each `--task`."""
