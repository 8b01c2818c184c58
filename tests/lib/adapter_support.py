"""Starting an adapter as a run does, and playing written replies on all of its rows."""

import json
from pathlib import Path

from scripted_engine import RepeatingEngine

import grpo_multistep as grpo
from runtime.engine import scheduler
from tasks.contract import load_task_file, read_tasks
from utils.config import parse_args

LIMITS = "--max-model-len 2000 --max-response-tokens 200 --max-turns 4 --rollout transformers"


def call(tool, /, **arguments):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"


def write_rows(rows, name="rows.jsonl"):
    """In the working folder."""
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def arguments(task, options, flags=""):
    return parse_args(grpo.Args, [*f"--task {task} {LIMITS} {flags}".split(), "--task-args", json.dumps(options)])


def start(chat, task, options, rows=None, flags=""):
    args = arguments(task, options, f"{flags} --dataset {write_rows(rows)}" if rows else flags)
    return args, read_tasks(args, load_task_file(args, chat, args.max_model_len, args.max_response_tokens))


def play_tasks(chat, args, tasks, replies, group_size=1):
    """Each episode gets the replies in turn."""
    args.group_size = group_size
    engine = RepeatingEngine(chat, lambda prompt: replies[min(prompt.count("assistant\n"), len(replies)) - 1])
    return scheduler.wait(grpo.rollout(args, engine, dict(enumerate(tasks))))


def play_rows(chat, task, options, rows, replies, group_size=1):
    return play_tasks(chat, *start(chat, task, options, rows), replies, group_size)
