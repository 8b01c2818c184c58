"""An `environment_factory` of TRL's GRPOTrainer, unchanged: its public methods are the tools.

accelerate launch grpo_multistep.py --task trl_environment --task-args environment=my_env.py:Counter
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from tasks import trl_rewards
from tasks.adapting import find, try_a_reply
from tasks.contract import Loader, Task
from utils.data import UnusableRow
from utils.episodes import Episode
from utils.errors import require

grade_group = trl_rewards.grade_group


def configure(
    loader: Loader,
    environment: str,
    rewards: Any = (),
    weights: Any = None,
    tools: Any = (),
    correct: Any = (),
    threshold: float = 1,
) -> None:
    """`environment` names a class, a function that builds one, or a dictionary of those."""
    Environment.set_up(loader, rewards, weights, tools, correct, threshold)
    found = find(loader, environment, "environment_factory")
    Environment.factories = found if isinstance(found, dict) else {None: found}


def generate_rows(count: int = 1000) -> list[dict[str, Any]]:
    """For an environment that makes up its own problems."""
    return [{"seed": seed} for seed in range(count)]


def check_at_start(tasks: list[Task]) -> None:
    trl_rewards.require_columns(tasks)
    for task in {str(task.row.get("environment")): task for task in tasks}.values():
        try_a_reply(task)


class Environment(trl_rewards.Environment):
    factories: ClassVar[dict[str | None, Callable[[], Any]]]  # by the column `environment`; one alone is under None
    own_functions = ("get_reward",)

    def __init__(self, row: dict[str, Any]) -> None:
        cells = dict(row)
        name = None if None in self.factories else cells.pop("environment", "")
        if name not in self.factories:
            raise UnusableRow(f"its 'environment' is none of {', '.join(map(str, self.factories))}")
        self.own = self.factories[name]()
        self.name = type(self.own).__name__
        methods = dict(inspect.getmembers(type(self.own), inspect.isfunction))
        require("reset" in methods, f"{self.name} has no `reset(self, **row)`")
        self.has_reward = "get_reward" in methods
        require(self.has_reward or self.rewards, f"{self.name} has no `get_reward(self)`: give --task-args rewards=")
        public = [method for method in methods if not method.startswith("_") and method not in ("reset", "get_reward")]
        self.tools = [*self.tools, *(getattr(self.own, method) for method in public)]

        row["prompt"] = row.get("prompt") or [{"role": "user", "content": ""}]
        super().__init__(row)
        observation = trl_rewards.call_with(self.own.reset, cells)
        require(isinstance(observation, str | None), f"{self.name}.reset() must return text or None, and not be async")
        self.messages[-1]["content"] += observation or ""
        self.is_conversational = True

    def reward(self, episode: Episode) -> Any:
        self.episode = episode
        return self.own.get_reward() if self.has_reward else 0.0

    def own_score(self) -> dict[str, float]:
        return {self.name: self.episode.reward} if self.has_reward else {}
