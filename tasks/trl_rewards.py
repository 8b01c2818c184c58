"""Reward functions of TRL's GRPOTrainer, unchanged, on its rows. docs/adapters.md has the options.

accelerate launch grpo_multistep.py --task trl_rewards --dataset FILE \\
    --task-args 'rewards=[trl.rewards:accuracy_reward, my_rewards.py:brevity]' 'weights=[1, 0.1]'
"""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from statistics import fmean
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from runtime.chat.conversations import holds_messages
from runtime.chat.row_meaning import check_text_only
from tasks.adapting import awaited, find, read_threshold, try_a_reply
from tasks.contract import Loader, Task
from tasks.maths import read_prompt
from utils.chat import Message
from utils.episodes import Episode
from utils.errors import require


class Reward(NamedTuple):
    function: Callable[..., Any]
    weight: float


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def read_rewards(loader: Loader, entries: Any, weights: Any) -> dict[str, Reward]:
    """An entry names a function or a list of them. `{FACTORY: {its arguments}}` stands for what that returns."""
    functions = []
    for entry in as_list(entries):
        if isinstance(entry, dict):
            functions += [find(loader, name, "reward_funcs")(**arguments or {}) for name, arguments in entry.items()]
        else:
            functions += as_list(find(loader, entry, "reward_funcs"))
    weights = [1] * len(functions) if weights is None else as_list(weights)
    are_numbers = all(isinstance(weight, int | float) for weight in weights)
    require(are_numbers and len(weights) == len(functions), f"--task-args weights: give {len(functions)} numbers")
    rewards = {}
    for number, (function, weight) in enumerate(zip(functions, weights, strict=True), 1):
        require(callable(function), f"--task-args rewards: {function!r} is not a function")
        inner = getattr(function, "func", function)  # of a partial
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        rewards[f"{name}_{number}" if name in rewards else name] = Reward(function, weight)
    return rewards


def configure(
    loader: Loader, rewards: Any, weights: Any = None, tools: Any = (), correct: Any = (), threshold: float = 1
) -> None:
    """`correct` names the functions that decide whether an episode is right, which takes a score of `threshold`."""
    Environment.set_up(loader, rewards, weights, tools, correct, threshold)
    require(Environment.rewards, "--task-args rewards: name at least one function")


def check_at_start(tasks: list[Task]) -> None:
    require_columns(tasks)
    try_a_reply(tasks[0])


def require_columns(tasks: list[Task]) -> None:
    """A set without a function's column would have None in it, and another function would decide what is correct."""
    environment = tasks[0].file.own_class
    lacking = environment.columns - {name for task in tasks for name in task.own_row()} - {"prompt"}
    for name, reward in environment.rewards.items():
        parameters = inspect.signature(reward.function).parameters.values()
        needed = lacking.intersection(one.name.lower() for one in parameters if one.default is one.empty)
        require(not needed, f"{name} takes {', '.join(needed)}, and no row of one of the sets has that column")


def call_with(function: Callable[..., Any], columns: dict[str, Any]) -> Any:
    """We read the names of columns in lower case, and the function may spell them as its data set does."""
    spelling = {name.lower(): name for name in inspect.signature(function).parameters}
    return function(**{spelling.get(name, name): value for name, value in columns.items()})


class Environment:
    rewards: ClassVar[dict[str, Reward]]
    columns: ClassVar[set[str]]  # of all rows: as in `datasets`, a row has None in those that it lacks
    deciding: ClassVar[list[str]]  # the functions that say whether an episode is right; if none, the first does
    threshold: ClassVar[float]
    own_functions: ClassVar[tuple[str, ...]] = ()
    tools: list[Any]
    own: Any = None  # see trl_environment.py

    @classmethod
    def set_up(cls, loader: Loader, rewards: Any, weights: Any, tools: Any, correct: Any, threshold: Any) -> None:
        cls.rewards, cls.columns = read_rewards(loader, rewards, weights), set()
        cls.deciding, cls.threshold = as_list(correct), read_threshold(threshold)
        known = [*cls.own_functions, *cls.rewards]
        for name in cls.deciding:
            require(name in known, f"--task-args correct: {name!r} is none of {', '.join(known)}")
        cls.tools = [tool for name in as_list(tools) for tool in as_list(find(loader, name, "tools"))]

    def __init__(self, row: dict[str, Any]) -> None:
        check_text_only(row)
        self.row, self.messages = row, read_prompt(row, "prompt")
        self.is_conversational = holds_messages(row["prompt"]) or bool(self.tools)
        self.columns.update(row)
        self.correct: float = False  # NaN where no function decides
        self.scores: dict[str, float] = {}  # without weights, of the functions that apply
        self.logged: dict[str, list[float]] = defaultdict(list)

    def prompt(self) -> list[Message]:
        return self.messages

    def reward(self, episode: Episode) -> Any:
        self.episode = episode
        return 0.0

    def own_score(self) -> dict[str, float]:
        return {}

    def completion(self, transcript: list[Message]) -> str | list[Message]:
        if not self.is_conversational:
            return transcript[-1]["content"]
        return [as_in_trl(message) for message in transcript[len(self.messages) :]]

    def grade(self) -> dict[str, float] | None:
        """As in TRL, an episode to which no function applies is left out."""
        scores, first = self.scores, next(iter(self.rewards), "")
        if self.own_score():
            scores, first = scores | {"get_reward": self.episode.reward}, "get_reward"
        # By the sum, or by the next function, a wrong answer in the right format would count.
        verdicts = [scores[name] >= self.threshold for name in self.deciding or [first] if name in scores]
        self.correct = all(verdicts) if verdicts else math.nan
        if not self.scores:
            self.episode.correct = None  # it is about to fail, which would count as wrong
            return None
        return {name: reward.weight * self.scores[name] for name, reward in self.rewards.items() if name in self.scores}

    def metrics(self) -> dict[str, float]:
        return self.scores | {name: fmean(values) for name, values in self.logged.items()}


def as_in_trl(message: Message) -> Message:
    if "tool_calls" not in message:
        return {key: message[key] for key in ("role", "name", "content") if key in message}
    calls = [{"type": "function", "function": call["function"]} for call in message["tool_calls"]]
    return {"role": "assistant", "content": message["text"], "tool_calls": calls}


def keyword_arguments(envs: list[Environment], transcripts: list[list[Message]]) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        for env in envs:
            env.logged[name].append(float(value))

    def log_extra(column: str, values: list[Any]) -> None:
        for env, value in zip(envs, values, strict=True):
            env.episode.info.setdefault("extra", {})[column] = str(value)

    columns = sorted(envs[0].columns - {"prompt", "completion"})
    arguments: dict[str, Any] = {column: [env.row.get(column) for env in envs] for column in columns}
    if envs[0].own is not None:
        arguments["environments"] = [env.own for env in envs]
    return arguments | {
        "prompts": [env.messages if env.is_conversational else env.row["prompt"] for env in envs],
        "completions": [env.completion(transcript) for env, transcript in zip(envs, transcripts, strict=True)],
        "completion_ids": [env.episode.tokens[env.episode.turns[0].start :] for env in envs],
        "trainer_state": SimpleNamespace(global_step=envs[0].episode.turns[0].version),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def grade_group(envs: list[Environment], transcripts: list[list[Message]]) -> Awaitable[list[Any]]:
    """As in TRL, plain functions run in the main thread and outside any loop, and then the async ones side by side."""
    arguments = keyword_arguments(envs, transcripts)
    results = [call_with(reward.function, arguments) for reward in envs[0].rewards.values()]
    return weighted(envs, results)


async def weighted(envs: list[Environment], results: list[Any]) -> list[dict[str, float] | None]:
    """None means that a function does not apply."""
    for env in envs:
        env.scores = env.own_score()
    for name, scores in zip(envs[0].rewards, await asyncio.gather(*map(awaited, results)), strict=True):
        fits = hasattr(scores, "__len__") and len(scores) == len(envs)
        require(fits, f"{name} must return a list with one reward for each completion, not {scores!r}")
        for env, score in zip(envs, scores, strict=True):
            if score is not None and not math.isnan(score):
                env.scores[name] = float(score)
    return [env.grade() for env in envs]
