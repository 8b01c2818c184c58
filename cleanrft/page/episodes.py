"""The episodes of runs as a stream: each once, and each held-out one with the identity of its problem."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cleanrft.page.prompts import Context, contexts_of, worked_examples
from cleanrft.pairing import Identity, Record, identified
from cleanrft.runs import RunFolder, read_records

SHORT_FILES = ("samples.jsonl", "extremes.jsonl")  # they repeat a few episodes, without the set and the row
ProblemsByPrompt = defaultdict[str, set[Identity]]


@dataclass
class StoredEpisode:
    run: int  # its place on the command line
    file: str
    record: Record
    contexts: list[Context]
    problem: Identity | None = None  # of a held-out episode

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def set_label(self) -> str:
        if self.problem is None:
            return str(self.record.get("split"))
        return "held-out" if self.problem.set == "default" else f"held-out: {self.problem.set}"

    @property
    def identity(self) -> str:
        """What the episodes of a group share. That of a held-out problem is the same at every step and in every run."""
        if self.problem is None:
            return f"{self.run}.{self.step}.{self.record.get('group', 0)}"
        return hashlib.sha256(json.dumps(self.problem).encode()).hexdigest()[:16]


def step_files(folder: Path) -> dict[int, Path]:
    by_name = {path.stem.removeprefix("step_"): path for path in folder.glob("step_*.jsonl")}
    return dict(sorted((int(name), path) for name, path in by_name.items() if name.isdecimal()))


def half_written_steps(run: RunFolder) -> list[int]:
    """An evaluation's episodes are written as they end, and its metrics once all have."""
    scored = {logged["step"] for logged in run.curve if any(name.startswith("eval/") for name in logged)}
    return [step for step in step_files(run.path / "eval") if step not in scored]


def read_episodes(runs: list[RunFolder]) -> Iterator[StoredEpisode]:
    """The evaluations of all runs come first, since they tell which problem a prompt in samples.jsonl belongs to."""
    problems: ProblemsByPrompt = defaultdict(set)
    for number, run in enumerate(runs):
        for path in step_files(run.path / "eval").values():
            for problem, record in identified(read_records(path)):
                contexts = contexts_of(record)
                problems[json.dumps(contexts[0].prompt, sort_keys=True)].add(problem)
                yield StoredEpisode(number, f"eval/{path.name}", record, contexts, problem)
    for number, run in enumerate(runs):
        examples = worked_examples(record for name in SHORT_FILES for record in records_in(run.path / name))
        yield from held_out_samples(number, run.path, examples, problems)
        yield from training_episodes(number, run.path, examples)


def records_in(path: Path) -> Iterator[Record]:
    if path.exists():
        yield from read_records(path)


def held_out_samples(
    run: int, folder: Path, examples: set[bytes], problems: ProblemsByPrompt
) -> Iterator[StoredEpisode]:
    """Of the evaluations that eval/ lacks. They have no row, so the prompt stands for it."""
    in_full = step_files(folder / "eval")
    samples = (record for record in records_in(folder / "samples.jsonl") if record.get("split") == "eval")
    for step, records in itertools.groupby(samples, key=lambda record: record["step"]):
        if step in in_full:
            continue
        stand_ins = []
        for record in records:
            episode = StoredEpisode(run, "samples.jsonl", record, contexts_of(record, examples))
            prompt = episode.contexts[0].prompt
            if not prompt:  # it failed before it had one, and nothing says which problem it was
                prompt = [{"run": run, "step": step}]
            group = json.dumps([record["group"], prompt])  # each set numbers its groups from 0
            stand_ins.append({"group": group, "row": prompt, "episode": episode})
        for by_prompt, stand_in in identified(stand_ins):
            episode = stand_in["episode"]
            with_this_prompt = problems[by_prompt.row]
            if len(with_this_prompt) == 1 and by_prompt.repeat == 0:
                (episode.problem,) = with_this_prompt
            else:
                episode.problem = by_prompt
            yield episode


def training_episodes(run: int, folder: Path, examples: set[bytes]) -> Iterator[StoredEpisode]:
    """Each group is taken from the fullest file that has it."""
    names = [f"train/{path.name}" for path in step_files(folder / "train").values()]
    file_of_group: dict[tuple[int, int | None], str] = {}
    for name in [*names, *SHORT_FILES]:
        for record in records_in(folder / name):
            if record.get("split") == "eval":
                continue
            if file_of_group.setdefault((record["step"], record.get("group")), name) == name:
                yield StoredEpisode(run, name, record, contexts_of(record, examples))
