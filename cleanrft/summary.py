"""What the report's tables say: of groups, of their differences from a baseline, and of one evaluation."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cleanrft import tables
from cleanrft.comparisons import Difference, baseline_of, caveats, difference
from cleanrft.groups import Group
from cleanrft.intervals import Estimate
from cleanrft.runs import series
from cleanrft.scores import Score, accuracy_tells, estimate_of, held_out_scores, read_outcomes

# How a file of each format begins, if it is an earlier report.
OWN_TABLES = {
    ".md": f"<!-- {tables.MARK}".encode(),
    ".csv": b"runs,seeds,set,measure,step,problems,score,seed_sd,",
    ".tex": f"% {tables.MARK}".encode(),
}


@dataclass
class Result:
    """Of one group on one set."""

    score: Score
    estimate: Estimate
    counts: str
    baseline: Score | None  # of the same set and measure
    difference: Difference | None
    caveats: list[str]


class Summary:
    def __init__(self, groups: list[Group], baseline: Group, measure: str | None, last_step: float) -> None:
        self.groups, self.baseline = groups, baseline
        self.scores = held_out_scores(groups, measure, last_step)
        self.results = []
        for score in self.scores:
            other = baseline_of(score, self.scores, baseline)
            compared = difference(other, score) if other and other is not score else None
            self.results.append(Result(score, *score.estimate(), other, compared, caveats(score, other, last_step)))
        self.names_sets = any(score.set != "default" for score in self.scores)

    def _of(self, group: Group) -> list[Result]:
        return [result for result in self.results if result.score.group is group]

    def notes(self) -> list[str]:
        notes = []
        for group in self.groups:
            own = [caveat for result in self._of(group) for caveat in result.caveats]
            if self.results and not self._of(group):
                own = ["has no evaluation that all of its seeds have logged"]
            notes += [f"{group.label} {caveat}" for caveat in dict.fromkeys(own)]
        return notes

    # ---- For the terminal ----

    def text(self) -> str:
        rows = []
        for group in self.groups:
            rows += [_progress(group) | self._score_cells(result) for result in self._of(group)] or [_progress(group)]
        parts = [tables.as_table(rows)]
        if differences := self._difference_rows():
            parts.append(f"Differences from {self.baseline.label}, paired by problem:\n{tables.as_table(differences)}")
        if notes := self.notes():
            parts.append("\n".join(f"Note: {tables.one_line(note)}" for note in notes))
        return "\n\n".join(parts)

    def _score_cells(self, result: Result) -> dict[str, str]:
        score = result.score
        style = ".1%" if score.measure == "accuracy" else ".3f"
        cells = {"set": score.set} if self.names_sets else {}
        cells["held-out at first"] = _with_spread(score.logged[min(score.logged)], style) if score.logged else "-"
        cells["at last"] = f"{_with_spread(score.by_seed, style)} ({score.measure}, step {score.step})"
        cells["problems"] = str(score.problems or "-")
        return cells | _interval_cells(result.estimate, result.counts, style)

    def _difference_rows(self) -> list[dict[str, str]]:
        rows = []
        for group in self.groups:
            if group is self.baseline:
                continue
            own = self._of(group)
            rows += [_difference_cells(result) for result in own]
            own_sets = {result.score.set for result in own}
            for missing in self._of(self.baseline):
                if own and missing.score.problems and missing.score.set not in own_sets:
                    problems = f"0 shared of {missing.score.problems} and 0"
                    rows.append({"runs": group.label, "set": missing.score.set, "problems": problems})
        return rows

    # ---- For files ----

    def write(self, path: Path) -> None:
        suffix = path.suffix.lower()
        if suffix == ".csv":
            text = tables.as_csv([self._numbers(result) for result in self.results])
        else:
            rows = [self._paper_cells(result) for result in self.results]
            render = tables.as_markdown if suffix == ".md" else tables.as_latex
            text = render(rows, [*self._captions(), *self.notes()])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")

    def _numbers(self, result: Result) -> dict[str, Any]:
        score, compared = result.score, result.difference or Difference(None)
        low, high = _limits(result.estimate)
        least, most = _limits(compared.estimate)
        return {
            "runs": score.group.label,
            "seeds": len(score.group.runs),
            "set": score.set,
            "measure": score.measure,
            "step": score.step,
            "problems": score.problems,
            "score": result.estimate.mean,
            "seed_sd": statistics.stdev(score.by_seed) if len(score.by_seed) > 1 else None,
            "low": low,
            "high": high,
            "counts": result.counts,
            "baseline": self.baseline.label,
            "shared_problems": None if compared.of_problems is None else len(compared.of_problems),
            "difference": compared.estimate.mean if compared.estimate else None,
            "difference_low": least,
            "difference_high": most,
            "difference_counts": compared.counts,
            "notes": ". ".join(result.caveats),
        }

    def _paper_cells(self, result: Result) -> dict[str, str]:
        score = result.score
        cells = {"Runs": score.group.label}
        if self.names_sets:
            cells["Set"] = score.set
        cells |= {"Seeds": str(len(score.group.runs)), "Step": str(score.step)}
        title = "Accuracy (%)" if score.measure == "accuracy" else score.measure.capitalize()
        if len({other.measure for other in self.scores}) > 1:
            cells["Measure"], title = title, "Score"
        cells[title] = _with_interval(result.estimate, score.measure)
        if result.difference and result.difference.estimate:
            cells["Difference"] = _with_interval(result.difference.estimate, score.measure, sign="+")
        return cells

    def _captions(self) -> list[str]:
        counted: dict[str, dict[str, None]] = {}
        for result in self.results:
            name = result.score.group.label + (f" on {result.score.set}" if self.names_sets else "")
            counted.setdefault(result.counts, {})[name] = None
            if result.difference:
                counted.setdefault(result.difference.counts, {})[f"the difference of {name}"] = None
        counted.pop("", None)
        captions = [f"Differences are from {self.baseline.label}."] if len(self.groups) > 1 else []
        for counts, names in counted.items():
            which = f": {', '.join(names)}" if len(counted) > 1 else ""
            captions.append(f"In brackets are 95% intervals that count {counts}{which}.")
        return captions


def _progress(group: Group) -> dict[str, str]:
    cells = {"runs": group.label, "seeds": ",".join(str(run.flags.get("seed")) for run in group.runs)}
    cells["steps"] = ",".join(dict.fromkeys(str(run.last_step) for run in group.runs))
    if rewards := series(group.curves, "reward/mean"):
        cells["last reward"] = _with_spread(rewards[max(rewards)], ".3f")
    return cells


def _difference_cells(result: Result) -> dict[str, str]:
    score, compared = result.score, result.difference
    cells = {"runs": score.group.label, "set": score.set}
    if not (compared and result.baseline):
        return cells | {"problems": f"the baseline has no {score.measure} here"}
    cells["problems"] = "not paired"
    if compared.of_problems is not None:
        cells["problems"] = f"{len(compared.of_problems)} shared of {result.baseline.problems} and {score.problems}"
        cells["better on"] = str(sum(compared.of_problems > 0))
        cells["worse on"] = str(sum(compared.of_problems < 0))
    if compared.estimate is None:
        return cells
    if score.measure == "accuracy":
        points = _in_points(compared.estimate)
        return cells | {"difference": f"{points.mean:+.1f} points"} | _interval_cells(points, compared.counts, "+.1f")
    cells["difference"] = f"{compared.estimate.mean:+.3f} in {score.measure}"
    return cells | _interval_cells(compared.estimate, compared.counts, "+.3f")


def _in_points(estimate: Estimate) -> Estimate:
    return Estimate(*(100 * number for number in estimate))


def _limits(estimate: Estimate | None) -> tuple[float, float] | tuple[None, None]:
    return (estimate.low, estimate.high) if estimate and math.isfinite(estimate.low) else (None, None)


def _interval(estimate: Estimate, style: str) -> str:
    return f"{estimate.low:{style}} to {estimate.high:{style}}" if math.isfinite(estimate.low) else "-"


def _interval_cells(estimate: Estimate, counts: str, style: str) -> dict[str, str]:
    return {"95% interval": _interval(estimate, style), "interval accounts for": counts or "-"}


def _with_spread(values: list[float], style: str) -> str:
    spread = f" ± {statistics.stdev(values):{style}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{style}}{spread}"


def _with_interval(estimate: Estimate, measure: str, sign: str = "") -> str:
    style = f"{sign}.3f"
    if measure == "accuracy":
        estimate, style = _in_points(estimate), f"{sign}.1f"
    text = f"{estimate.mean:{style}}"
    if math.isfinite(estimate.low):
        text += f" [{estimate.low:{style}}, {estimate.high:{style}}]"
    return text.replace("-", "−")


def score_table(metrics: dict[str, float], path: Path, samples: int) -> str:
    """Of one evaluation, whose episodes are in `path`."""
    rows = []
    for name, outcomes in read_outcomes(path).items():
        prefix = f"eval/{name}/"
        logged = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
        accuracies = [outcome for own in outcomes.accuracy.values() for outcome in own]
        rewards = [reward for own in outcomes.reward.values() for reward in own]
        row = {"set": name, "problems": str(len(outcomes.problems))}
        if accuracy_tells(accuracies, rewards):
            estimate = estimate_of([outcomes.accuracy], "accuracy")
            row[f"avg@{samples}"] = f"{logged[f'avg@{samples}']:.1%}"
            row["95% interval"] = _interval(estimate, ".1%")
            row |= {key: f"{value:.1%}" for key, value in logged.items() if key.startswith("pass@") and key != "pass@1"}
        elif rewards:
            row["reward"] = f"{statistics.fmean(rewards):.3f}"
            row["its 95% interval"] = _interval(estimate_of([outcomes.reward], "reward"), ".3f")
        if "reply_tokens" in logged:
            row["reply tokens"] = f"{logged['reply_tokens']:.1f}"
        if outcomes.undecided:
            row["undecided episodes"] = str(outcomes.undecided)
        rows.append(row)
    return tables.as_table(rows)
