"""The bookkeeping of one run: its folder, its position and limits, what is due at a step, logs and checkpoints."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from utils import job, lifetime, lineage, memory, migration
from utils.checkpoint import Checkpoints, require_resumable, weights_digest
from utils.config import settings
from utils.episodes import Episode
from utils.errors import RunError, require
from utils.flags import ScheduleFlags, TrainFlags
from utils.job import say
from utils.logger import Logger, append_episodes, claim_folder, last_logged_step, task_code_changed
from utils.redaction import hidden_flag
from utils.seeds import derive_seed, seed_everything, shuffled_index
from utils.trained_state import Tensors, TrainedState

T = TypeVar("T")
ALWAYS_FIXED = ("model", "lora_rank", "lora_alpha", "lora_targets", "seed", "decimal_mark")
EVAL_TRANSCRIPTS = 8
# The flags that change what a held-out score means.
MEASURING = re.compile(
    r"eval_(?!interval).*|max_(\w+_tokens|turns|model_len)|task|task_args|\w+_(column|parser)|chat_template.*"
    r"|tool_call_newlines|judge_model"
)
_stepped: set[torch.optim.Optimizer] = set()  # since the step began


@register_optimizer_step_pre_hook
def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if threading.current_thread() is threading.main_thread():  # a task's code may train something of its own
        _stepped.add(optimizer)


class Run:
    """`step` counts from 1, and is 0 before training. `cursor` counts the items of the data that steps have taken."""

    current: ClassVar["Run | None"] = None  # for a reward that follows the run's progress

    def __init__(
        self,
        args: TrainFlags,
        script: str,
        data: tuple[Any, ...],
        batch_size: int = 1,
        max_steps: int | None = None,
        max_items: float = math.inf,
        task_files: dict[str, Path] | None = None,
        fixed: Collection[str] = (),
        trained_rows: Collection[int] = (),
        prompting: dict[str, Any] | None = None,
    ) -> None:
        """A resume may change neither the `repr` of `data` nor the flags in `fixed`. The source files are copied.

        `prompting` says how an export must prompt, as the arguments of `as_trained`. Checkpoints hold it.
        """
        self.args, self.data, self.batch_size = args, data, batch_size
        self.max_steps = math.inf if max_steps is None else max_steps
        self.max_cursor = max_items
        lifetime.collect_background()  # an earlier run of this process may still be saving
        self.folder = claim_folder(args.output_dir, args.resume)
        fingerprint = derive_seed(*data)
        problem = "the ranks have read different data: is a file unlike on one node, or does the task draw its rows?"
        require(len(set(job.all_gather(fingerprint))) == 1, problem)
        flags = settings(args)
        takes_weights = not flags.get("model_config")  # with a config, --model gives only the tokenizer
        self.model_weights = weights_digest(args.model, flags.get("model_revision")) if takes_weights else None
        identity = flags | {"fingerprint": fingerprint, "model_weights": self.model_weights}
        first_format = migration.first_format(self.folder) if args.resume else migration.FORMAT
        self.checkpoints = Checkpoints(self.folder, args.keep_checkpoints, identity, first_format)
        self.checkpoints.background = args.async_save

        self.state: dict[str, Any] = {"step": 0, "cursor": 0}  # what a recipe adds comes back from a checkpoint
        self.trained = TrainedState()
        self.prompting = {} if prompting is None else prompting
        self.stored: dict[str, Any] = {}  # the `state.json` that the run resumes from
        newest = self.checkpoints.newest() if args.resume else None
        self.resumed = newest is not None
        if newest:
            path, stored = newest
            stored["settings"] = {name: hidden_flag(name, value) for name, value in stored["settings"].items()}
            migration.upgrade(path, stored, identity, data)
            require_resumable(path, stored["settings"], identity, [*ALWAYS_FIXED, *fixed])
            say(f"Resuming from {path}")
            self.stored, self.state = stored, stored["state"]
            self.prompting |= self.state.pop("prompting", {}) | self.prompting
        self.step: int = self.state.pop("step")
        self.cursor: int = self.state.pop("cursor")
        self._plan()
        Run.current = self

        self._protect_final_model()
        first_step = self.step + 1 if self.resumed else 0
        self.logger = Logger(self.folder, args, first_step, self.planned_steps, script, task_files, fingerprint)
        if self.resumed:
            self._resume_best(self.stored["settings"], identity)
        if job.RANK == 0 and self.planned_steps:  # each checkpoint and export gets a copy
            earlier = lineage.read_digests(newest[0]) if newest else set()
            lineage.write_digests(self.folder, {*trained_rows, *earlier, *lineage.read_digests(args.model)})
        self.can_evaluate = True
        self.shown_errors: set[str] = set()  # the types whose traceback has been printed
        self.evaluated: list[Episode] = []  # the outcomes of the last evaluation
        self.examples: list[Episode] = []  # a few of its episodes, whole
        seed_everything(args.seed)  # a new head starts the same on every rank, and in every run of this seed
        self._begin_step()

    def _resume_best(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        """The checkpoint's own best is linked again, since a later step may have taken its place."""
        best = self.state.get("best_step")
        measures = list(filter(MEASURING.fullmatch, now))
        is_sampled = now.get("eval_samples", 1) > 1 or now.get("eval_top_p", 1) < 1 or now.get("eval_top_k")
        if is_sampled and now["eval_temperature"] is None:
            measures.append("temperature")
        (is_edited,) = job.gather([task_code_changed(self.folder, since=self.step)] if job.RANK == 0 else [])
        is_comparable = not is_edited and all(before.get(name, now[name]) == now[name] for name in measures)
        if best is not None and not (is_comparable and best in self.checkpoints.steps()):
            say(f"resume: the best step, {best}, is pruned or was evaluated otherwise, so the next evaluation is best")
            self.state["best_score"] = None
        if job.RANK == 0:
            self.checkpoints.link_best(best)

    def evaluate_on(self, rows: object) -> None:
        """A best score that was reached on other rows no longer counts."""
        self.can_evaluate = bool(rows)
        require(rows or self.max_steps, "--total-steps 0 only evaluates, and no row is held out: raise --eval-share")
        digest = derive_seed(rows)
        if self.state.get("evaluated_on", digest) != digest and self.state.get("best_score"):
            say("resume: the evaluation's rows have changed, so the next evaluation is best")
            self.state["best_score"] = None
        self.state["evaluated_on"] = digest

    def _protect_final_model(self) -> None:
        (reached,) = job.gather([last_logged_step(self.folder)] if job.RANK == 0 else [])
        if (self.folder / "final").exists() and max(self.planned_steps, self.step) < reached:
            problem = f"{self.folder} has reached step {reached}, and this run would replace final/ by an earlier model"
            raise RunError(f"{problem}: raise --total-steps, or move final/ away")

    # ---- Position ----

    def next_step(self) -> bool:
        """Begin another step, unless a limit is reached."""
        lifetime.collect_background(wait=False)  # a save that has failed ends the run here
        if self.last:
            return False
        self._plan()
        self.step += 1
        seed_everything(self.args.seed, self.step, job.RANK)
        self._begin_step()
        self.logger.begin_step()
        return True

    def _plan(self) -> None:
        """Anew at each step, since steps may take more or less than a batch, and a resume must plan the same."""
        steps_of_data = self.step + (self.max_cursor - self.cursor) / self.batch_size
        self.planned_steps = math.ceil(min(self.max_steps, steps_of_data))

    def _begin_step(self) -> None:
        _stepped.clear()
        self.first_position = self.cursor
        self.is_taken_back = False
        self.clock = Stopwatch()
        self.metrics: dict[str, float] = {}
        self.samples: list[dict[str, Any]] = []
        self.episodes: list[Episode] = []

    def take_back_step(self) -> None:
        """Forget a step that has not trained yet, so that a resume takes its data again."""
        self.step -= 1
        self.cursor = self.first_position
        self.is_taken_back = True

    def upcoming(self, count: int | None = None) -> range:
        """The next positions in the endless stream of data: a batch of them, or `count`, and none past the limit."""
        if count is None:
            count = self.batch_size
        return range(self.cursor, int(min(self.cursor + count, self.max_cursor)))

    def take(self, items: Sequence[T] | np.ndarray, count: int | None = None) -> dict[int, T]:
        """The items at those positions, which are shuffled anew each epoch, by position. They count as this step's."""
        indices = {position: shuffled_index(position, len(items), self.args.seed) for position in self.upcoming(count)}
        return self.advance({position: items[index] for position, index in indices.items()})

    def advance(self, batch: dict[int, T]) -> dict[int, T]:
        """Count a batch that the recipe chose as this step's."""
        self.cursor += len(batch)
        return batch

    # ---- What is due, once the step has taken its data ----

    @property
    def last(self) -> bool:
        return self.step >= self.max_steps or self.cursor >= self.max_cursor

    def due(self, interval: int) -> bool:
        return interval > 0 and (self.last or self.step % interval == 0)

    @property
    def evaluates(self) -> bool:
        only_evaluating = self.max_steps == 0
        return self.can_evaluate and (only_evaluating or self.due(self.args.eval_interval))

    @property
    def saves(self) -> bool:
        """A best step is saved besides. It has been evaluated, so the engine is in sync, as a resume needs."""
        is_best = self.state.get("best_step") == self.step
        return self.due(self.args.save_interval) or (is_best and self.args.save_interval > 0)

    def syncs(self, interval: int) -> bool:
        """A resume starts with the engine in sync, so the step after a save must too."""
        return self.evaluates or self.saves or self.step % interval == 0

    # ---- Logs ----

    def timed(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self.clock(name)

    def stop_clock(self) -> None:
        """Records what the step has cost. Every rank must call this."""
        seconds = self.clock.elapsed()
        self.metrics |= self.clock.times | {"time/step": seconds}
        self.metrics["tokens/per_second"] = self.metrics.get("tokens/forward", 0) / seconds
        if "tokens/sampled" in self.metrics:
            self.metrics["tokens/per_second_sampled"] = self.metrics["tokens/sampled"] / seconds
        self.metrics["memory/peak_gib"] = max(job.all_gather(memory.peak_bytes())) / memory.GIB

    def record(self, metrics: dict[str, float], groups: Sequence[list[Episode]] = (), split: str = "train") -> None:
        """Add to what `log` will write. The first of the step's `groups` is kept as transcripts."""
        self.metrics |= metrics
        self.episodes += [episode for group in groups for episode in group]
        if groups:
            self.samples += [episode.transcript(split) for episode in groups[0]]

    def add(self, name: str, amount: float) -> None:
        self.metrics[name] = self.metrics.get(name, 0) + amount

    def record_evaluation(self, metrics: dict[str, float], episodes: list[Episode], examples: list[Episode]) -> None:
        """The reward breaks ties, as those of a task on which no episode is ever wholly right."""
        self.metrics |= metrics
        self.evaluated, self.examples = episodes, examples[:EVAL_TRANSCRIPTS]
        outcome = "count as wrong in the evaluation" if metrics else "the evaluation has no score"
        self._report_failures([episode for episode in episodes if episode.correct is not None], outcome)
        if undecided := sum(episode.correct is None for episode in episodes):
            say(f"{undecided} of {len(episodes)} episodes are in no accuracy: the task cannot tell if they are right")
        self.samples += [episode.transcript("eval") for episode in self.examples]
        if metrics:
            accuracy = 0.0 if math.isnan(metrics["eval/accuracy"]) else metrics["eval/accuracy"]  # none was decided
            self.compete_for_best([accuracy, metrics["eval/reward"]])

    def compete_for_best(self, score: list[float]) -> None:
        """A trained step whose held-out score is the highest so far becomes `checkpoints/best`."""
        best_score = self.state.get("best_score")
        if self.step > 0 and all(map(math.isfinite, score)) and (best_score is None or score > best_score):
            self.state |= {"best_step": self.step, "best_score": score}

    def write_episodes(self, groups: list[list[Episode]], rows: Mapping[int, Any], eval_set: str | None = None) -> None:
        """Add to the step's file in eval/, or without a set in train/. `rows` has the data of each group."""
        split = "eval" if eval_set else "train"
        place = {"step": self.step} | ({"set": eval_set} if eval_set else {})
        records = (place | episode.record(split, rows[episode.group]) for group in groups for episode in group)
        append_episodes(self.folder / split / f"step_{self.step}.jsonl", records)

    def log(self) -> None:
        unsaved = _stepped - {state.optimizer for state in self.trained.optimizers.values()}
        if unsaved and self.step > 0:  # that of a warm start has done its work by then
            name = type(unsaved.pop()).__name__
            raise RunError(f"no checkpoint would hold what an optimizer ({name}) trains: give it to run.register()")
        ranked = sorted((episode for episode in self.episodes if not episode.failed), key=lambda one: one.reward)
        extremes = [episode.transcript("train") for episode in ranked[-1:] + ranked[:1]]
        self._plan()
        self.logger.total_steps = self.planned_steps
        self.logger.log(self.step, self.metrics, self.samples, extremes)
        self._report_failures(self.episodes, "were left out")

    def _report_failures(self, episodes: list[Episode], outcome: str) -> None:
        failures = [episode for episode in episodes if episode.failed]
        if failures:
            say(f"warning: {len(failures)} of {len(episodes)} episodes failed, and {outcome}: {failures[0].error}")
        if hung := sum("hung" in episode.info for episode in episodes):
            say(f"warning: the code of {hung} episodes could not be ended, and stays behind until the run ends")
        for episode in failures:
            kind = episode.error.partition(":")[0]
            if "traceback" in episode.info and kind not in self.shown_errors:
                say(episode.info["traceback"])
                self.shown_errors.add(kind)

    # ---- Storage ----

    def register(self, policy: torch.nn.Module, *optimizers: torch.optim.Optimizer, prefix: str = "") -> None:
        """Checkpoints will hold what the policy trains, all that it has beside its model, and the optimizers' state."""
        self.trained.add(policy, optimizers, prefix)
        has_frozen_weights = not all(parameter.requires_grad for parameter in policy.parameters())
        if self.resumed and self.model_weights and has_frozen_weights:
            before = self.stored["settings"].get("model_weights", self.model_weights)
            problem = f"{self.args.model} now holds other weights, and the checkpoint has only those that were trained"
            require(before == self.model_weights, f"cannot resume: {problem}")

    def save(self, further: Tensors | None = None) -> None:
        """What is registered, `state`, and any `further` tensors.

        A save that is due may end in the background. One after which the run stops would gain nothing by that.
        """
        for name in further or {}:
            require(":" in name or "/" in name, f"an export would take {name} for a weight: give its name a colon")
        tensors, optimizers = self.trained.describe()
        state = {"step": self.step, "cursor": self.cursor, "prompting": self.prompting} | self.state
        rest = {"state": state, "optimizers": optimizers}
        stops = self.last or self.is_taken_back or not self.saves
        self.checkpoints.save(self.step, tensors | (further or {}), rest, self.state.get("best_step"), wait=stops)

    def restore(self, further: Tensors | None = None) -> None:
        """Load what is registered, and into the `further` tensors."""
        tensors = self.trained.rebuild(self.stored["optimizers"]) | (further or {})
        lost = self.stored.get("lost_tensors", [])
        self.checkpoints.load(self.step, {name: tensor for name, tensor in tensors.items() if name not in lost})

    def finish(self) -> None:
        self.checkpoints.wait()
        self.logger.close()
        if self.examples:
            say(f"\nA held-out episode:\n{self.examples[-1]}")


class Stopwatch:
    """`with clock("time/train"):` adds the block's seconds to `times`."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: dict[str, float] = {}

    def elapsed(self) -> float:
        if job.DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - self.start

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        before = self.elapsed()
        yield
        self.times[name] = self.times.get(name, 0.0) + self.elapsed() - before


# ---- The learning rate ----


def learning_rate(args: ScheduleFlags, peak: float, step: int, total_steps: int) -> float:
    """Warm-up, plateau and decay. `step` counts from 1, and the last step is one short of the decay's end."""
    if step <= args.warmup_steps:
        return peak * step / args.warmup_steps
    decay_steps = total_steps - args.warmup_steps
    if args.decay_share is not None:
        decay_steps = min(decay_steps, round(total_steps * args.decay_share))
    decay_start = total_steps - decay_steps
    progress = max(0, step - 1 - decay_start) / max(decay_steps, 1)
    if args.decay == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    elif args.decay == "linear":
        factor = 1 - progress
    elif args.decay == "sqrt":
        factor = 1 - progress**0.5
    else:
        factor = 1
    return peak * (args.min_lr_factor + (1 - args.min_lr_factor) * factor)


def follow_schedule(
    args: ScheduleFlags, optimizer: torch.optim.Optimizer, step: int, total_steps: int
) -> dict[str, float]:
    """Set each parameter group's learning rate, whose peak is the one that it was made with. Logs the first."""
    for group in optimizer.param_groups:
        peak = group.setdefault("initial_lr", group["lr"])
        group["lr"] = learning_rate(args, peak, step, total_steps)
    if step == 1 and not any(group["initial_lr"] for group in optimizer.param_groups):
        say("warning: the weights do not change: raise --learning-rate, which is 0")
    return {"learning_rate": optimizer.param_groups[0]["lr"]}
