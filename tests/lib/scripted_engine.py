"""An engine that plays written replies, and task files to play them on."""

import itertools
import textwrap

import grpo_multistep as grpo
from runtime.engine import scheduler
from tasks.contract import Task, load_task_file
from utils.config import parse_args
from utils.episodes import Completion


class ScriptedEngine(scheduler.BatchEngine):
    """Each request gets the next reply."""

    def __init__(self, chat, replies):
        super().__init__()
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
    (episode,) = scheduler.wait(grpo.rollout(args, engine, {0: Task(file, row or {})}, evaluates=True))
    return episode, engine.prompts


def load_tasks(chat, flags, recipe=grpo):
    """What a recipe reads at its start: what it trains on, and then the tasks of its one evaluation set."""
    *trained, eval_sets = recipe.load_tasks(parse_args(recipe.Args, flags.split()), chat)
    return *trained, eval_sets["default"]


class RepeatingEngine(scheduler.Engine):
    """Answers at once, as a server would: `reply` gets the prompt's text. A long reply is cut off."""

    def __init__(self, chat, reply):
        super().__init__()
        self.chat, self.reply = chat, reply

    async def sample(self, request):
        tokens = self.chat.scripted(self.reply(self.chat.decode(request.prompt))).tokens
        kept = tokens[: request.max_tokens]
        return Completion(kept, [-place / 100 for place in range(len(kept))], finished=kept == tokens)


def player(chat, task, flags="", reply=lambda prompt: "done"):
    """A function that plays one step: a group for each of `count` rows, whose `n` counts on from step to step."""
    limits = "--max-model-len 2000 --max-response-tokens 100 --max-turns 3 --group-size 2"
    args = parse_args(grpo.Args, f"--task {task} {limits} {flags}".split())
    engine, numbers = RepeatingEngine(chat, reply), itertools.count()
    file = load_task_file(args, chat, args.max_model_len, args.max_response_tokens)

    def play_step(count=1):
        tasks = {n: Task(file, {"n": n}) for n in itertools.islice(numbers, count)}
        return scheduler.wait(grpo.rollout(args, engine, tasks))

    return play_step
