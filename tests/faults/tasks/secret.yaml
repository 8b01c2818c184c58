task: tests/faults/tasks/secret_task.py
task_args: ["api_key=${oc.env:MY_KEY}"]
