"""--free-running: the feed alone, then each recipe against a stand-in for a server. test_vllm.py has real ones."""

import asyncio
import importlib
import random
import threading
import time
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import support
from support import read_jsonl

import grpo_multistep as grpo
from runtime.engine import resolve, scheduler
from runtime.engine.feeds import open_feed
from runtime.engine.sampler import TransformersSampler
from utils.config import parse_args
from utils.episodes import Episode
from utils.errors import RunError
from utils.run import Run


def drive(folder, delay, tasks=24, stop_after=None, counts=None, **flags):
    """A loop with no model. Yields each step's number, its run and its episodes, whose `info` has task and version."""
    flags |= {"model": str(folder.parent), "output_dir": str(folder)}  # a Hub id's weights would be downloaded
    args = grpo.Args(rollout="server", free_running=True, eval_interval=0, **flags)
    run = Run(args, grpo.__file__, (), args.tasks_per_step, args.total_steps, args.max_items(tasks))
    engine = types.SimpleNamespace(version=run.step)

    async def play(episode):
        await asyncio.get_running_loop().run_in_executor(threads, delay, episode.info["task"], run)
        return [episode]

    def rollout(batch):
        episodes = [Episode(group, [], [], info={"task": batch[group], "version": engine.version}) for group in batch]
        return scheduler.start_batch(args, [play(episode) for episode in episodes])

    threads = ThreadPoolExecutor(64)
    feed = open_feed(args, run, engine, None, range(tasks), rollout)
    while run.step != stop_after and run.next_step():
        groups = feed.take(counts[run.step - 1] if counts else None)
        if run.syncs(args.sync_interval):
            engine.version = run.step
        if run.saves:
            run.save({"some:thing": grpo.torch.zeros(1)})
        yield run.step, run, [group[0] for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_each_task_is_trained_once_an_epoch_and_within_the_bound(tmp_path, seed):
    rng = random.Random(seed)
    staleness = rng.randint(0, 4)
    flags = {"max_staleness": staleness, "sync_interval": rng.randint(1, staleness + 1), "save_interval": 0}
    seconds = [rng.lognormvariate(-7, 1.5) for _ in range(24)]
    trained = Counter()
    for step, run, episodes in drive(
        tmp_path, lambda task, _: time.sleep(seconds[task]), epochs=2, tasks_per_step=rng.randint(1, 7), **flags
    ):
        assert all(step - 1 - episode.info["version"] <= staleness for episode in episodes)
        assert run.metrics["groups/dropped"] == 0
        trained.update(episode.info["task"] for episode in episodes)
    assert trained == dict.fromkeys(range(24), 2)


def test_slow_tasks_are_overtaken_but_never_dropped(tmp_path):
    def quarter_takes_until_its_deadline(task, run):
        start = run.step
        give_up = time.monotonic() + 0.3  # a step that waits for this task does not advance
        while task % 4 == 0 and run.step < start + 3 and time.monotonic() < give_up:
            time.sleep(0.001)

    steps = drive(tmp_path, quarter_takes_until_its_deadline, epochs=1, tasks_per_step=4, max_staleness=3)
    episodes = [episode for _, _, own in steps for episode in own]
    assert sorted(episode.info["task"] for episode in episodes) == list(range(24))
    assert [episode.group for episode in episodes] != list(range(24))


def test_a_resume_plays_the_tasks_that_were_in_flight(tmp_path):
    def delay(task, _):
        time.sleep(0.02 * (task % 3))

    flags = {"epochs": 1, "tasks_per_step": 4, "save_interval": 2}
    before = [episodes for _, _, episodes in drive(tmp_path, delay, stop_after=3, **flags)]
    after = [episodes for _, _, episodes in drive(tmp_path, delay, resume=True, **flags)]
    assert sorted(episode.info["task"] for episodes in before[:2] + after for episode in episodes) == list(range(24))


def test_groups_that_a_short_step_leaves_too_old_are_counted_and_played_again(tmp_path):
    counts = [2, 0, 0, 0, 2, 2]
    flags = {"total_steps": 6, "tasks_per_step": 2, "max_staleness": 1, "save_interval": 0}
    dropped, groups = 0, []
    for step, run, episodes in drive(tmp_path, lambda *_: None, counts=counts, **flags):
        assert all(step - 1 - episode.info["version"] <= 1 for episode in episodes)
        dropped += run.metrics["groups/dropped"]
        groups += [episode.group for episode in episodes]
    assert dropped == 2 and sorted(groups) == list(range(6))


class StandInServer(scheduler.Engine):
    def __init__(self, args, chat, policy, folder):
        super().__init__()
        self.sampler = TransformersSampler(args.model, "float32", chat.stop_ids, policy.tree_limit)
        self.lock, self.urls = threading.Lock(), ["the only one"]

    async def sample(self, request):
        with self.lock:
            return replace(self.sampler.generate([request])[0], version=self.version)

    def load_weights(self, weights):
        with self.lock:
            self.sampler.load_weights(weights)


@pytest.fixture
def run_freely(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resolve, "vllm_obstacle", lambda: None)

    def run(name, flags=""):
        recipe = importlib.import_module(name)
        monkeypatch.setattr(recipe, "start_engine", StandInServer)
        flags = f"--rollout server --free-running --max-staleness 2 --total-steps 5 --eval-size 2 {flags}"
        if name == "grpo_multistep":
            flags += f" --task {support.NOISY_TASK} --max-model-len 1024 --max-turns 4"
        recipe.main(parse_args(recipe.Args, support.small_run(tiny, tmp_path / "run", flags, turns=False)))
        return read_jsonl(tmp_path / "run/metrics.jsonl")[1:]

    return run


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("grpo_multistep", "--updates-per-batch 4"),
        ("bots_selector", "--eval-samples 1 --task-args per_level=4"),
        ("mix_chord", "--max-model-len 2000 --task-args count=60"),
        ("email_agent", "--warm-start-steps 0 --max-turns 2 --max-model-len 2000"),
    ],
)
@pytest.mark.slow
def test_each_recipe_runs_freely(run_freely, capsys, name, flags):
    steps = run_freely(name, flags)
    assert 1 <= max(step["sampler/lag"] for step in steps) <= 2
    assert [step["groups/sampled"] for step in steps] == [3] * 5 and steps[-1]["groups/in_flight"] == 0
    assert all(step["sampler/sync_gap"] < 1e-4 for step in steps[1:])
    assert support.undocumented(steps[1], name) == []
    assert name != "grpo_multistep" or "2 steps old when it is trained" in capsys.readouterr().out


@pytest.mark.slow
def test_the_alarm_catches_a_broken_sync_however_much_lag_is_allowed(run_freely, monkeypatch):
    monkeypatch.setattr(StandInServer, "load_weights", lambda *_: None)
    with pytest.raises(RunError, match="not running the trainer's weights"):
        run_freely("grpo_multistep", "--gap-per-lag 100")


def test_flags_that_cannot_keep_the_bound_are_refused(run_freely):
    with pytest.raises(RunError, match="--max-staleness must be at least"):
        run_freely("grpo_multistep", "--sync-interval 4")
    with pytest.raises(RunError, match="need --rollout server"):
        run_freely("grpo_multistep", "--rollout transformers")
