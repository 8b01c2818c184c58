"""An engine that plays written replies, and task files to play them on."""

import textwrap

import grpo_multistep as grpo
from tasks.contract import Task, load_task_file
from utils.config import parse_args


class ScriptedEngine:
    """Each request gets the next reply."""

    version = 0

    def __init__(self, chat, replies):
        self.chat, self.replies, self.prompts = chat, list(replies), []

    def generate(self, requests):
        self.prompts += [request.prompt for request in requests]
        return [self.chat.scripted(self.replies.pop(0)) for _ in requests]


def write_task(folder, source):
    path = folder / "task.py"
    path.write_text(textwrap.dedent(source))
    return str(path)


def play(chat, task, replies, flags="", row=None):
    """One episode, and the prompt of each of its turns."""
    limits = "--max-model-len 2000 --max-response-tokens 28 --max-turns 4"
    args = parse_args(grpo.Args, f"--task {task} --rollout transformers {limits} {flags}".split())
    grpo.resolve_args(args)
    engine = ScriptedEngine(chat, replies)
    file = load_task_file(args, chat, args.max_model_len, args.max_response_tokens)
    (episode,) = grpo.rollout(args, chat, engine, {0: Task(file, row or {})}, greedy=True)
    return episode, engine.prompts


def load_tasks(chat, flags, recipe=grpo):
    """What a recipe reads at its start: training tasks, and those for evaluation."""
    return recipe.load_tasks(parse_args(recipe.Args, flags.split()), chat)
