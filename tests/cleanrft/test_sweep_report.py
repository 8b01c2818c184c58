"""`cleanrft report` on folders of runs: their groups, their comparison, and the files for a paper."""

import csv
import json
import re
from pathlib import Path
from statistics import fmean

import matplotlib.style
import pytest
from matplotlib.text import Text

from benchmarks.lib.record import write_jsonl
from cleanrft import curves, report
from cleanrft.groups import grouped
from cleanrft.runs import find_runs
from cleanrft.summary import score_table
from utils.errors import RunError

FLAGS = {"model": "m", "lora_rank": 0, "total_steps": 20, "decay": "none", "eval_samples": 1, "eval_temperature": None}
FLAGS |= {"temperature": 1.0, "learning_rate": 1e-5, "clip_high": 0.2, "phi": False, "save_interval": 10, "logger": []}
CODE = {"source": {"grpo.py": "aaaaaa11"}, "shared_code": {"utils/": "bbbbbb11"}, "data": "cccccc11"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(step=0, code=None, command="python grpo.py", **flags):
    return {"step": step, "command": command, "flags": FLAGS | flags} | CODE | (code or {})


def old_start(step, words, commit="abc"):
    return {"step": step, "command": f"python grpo.py {words}", "commit": commit, "source": CODE["source"]}


def write_run(folder, *starts, seed=0, steps=20, metrics=lambda step: {}, **flags):
    """`flags` are those of the only start, or those of config.yaml after older starts."""
    starts = [dict(one) for one in starts or [start(**flags)]]
    for one in starts:
        if "flags" in one:
            one["flags"] = one["flags"] | {"seed": seed, "output_dir": folder}
    rows = [{"step": step, "loss": 1.0} | metrics(step) for step in range(steps + 1)]
    write_jsonl(Path(folder, "metrics.jsonl"), rows)
    Path(folder, "config.yaml").write_text(json.dumps(starts[-1].get("flags", FLAGS | flags | {"seed": seed})))
    Path(folder, "run.json").write_text(json.dumps({"format_version": 4, "starts": starts}))


def write_evaluation(folder, step, sets, logged=True):
    """Each set has one episode of each problem, as its reward, or as (reward, correct)."""
    records, metrics = [], {}
    for name, outcomes in sets.items():
        pairs = [outcome if isinstance(outcome, tuple) else (outcome, outcome == 1) for outcome in outcomes]
        for group, (reward, correct) in enumerate(pairs):
            place = {"step": step, "set": name, "group": group, "row": {"question": group}}
            records.append(place | {"reward": reward, "correct": correct})
        decided = [correct for _, correct in pairs if correct is not None]
        metrics[f"eval/{name}/avg@1"] = metrics["eval/accuracy"] = fmean(decided) if decided else None
        metrics[f"eval/{name}/reward"] = metrics["eval/reward"] = fmean(reward for reward, _ in pairs)
    write_jsonl(Path(folder, f"eval/step_{step}.jsonl"), records)
    if logged:
        rows = list(report.read_records(Path(folder, "metrics.jsonl")))
        rows[step] |= metrics
        write_jsonl(Path(folder, "metrics.jsonl"), rows)
    return metrics


def right(count, of=40):
    return [1] * count + [0] * (of - count)


def groups():
    return {group.name: [str(run.path) for run in group.runs] for group in grouped(find_runs([Path()]))}


@pytest.fixture
def table(monkeypatch):
    """Run a report without its figure, and return the rows of its CSV."""
    monkeypatch.setattr(report, "plot", lambda *_: None)

    def run(*words):
        report.main([*words, "--table", "table.csv"])
        return list(csv.DictReader(Path("table.csv").read_text().splitlines()))

    return run


# ---- Groups ----


@pytest.mark.parametrize(
    ("starts", "name"),
    [
        ([start(code={"shared_code": {"utils/": "dddddd11"}})], "utils/=dddddd"),
        ([start(code={"data": "dddddd11"})], "data=dddddd"),
        ([start(), start(11, {"source": {"grpo.py": "dddddd11"}})], "grpo.py=aaaaaa→dddddd@11"),
        ([start(), start(11, learning_rate=2e-5)], "learning_rate=1e-05→2e-05@11"),
        ([start(learning_rate=2e-5), start(11)], "learning_rate=2e-05→1e-05@11"),
        ([start(), start(6, phi=True), start(11)], "phi=False→True@6→False@11"),
        ([start(total_steps=30)], "total_steps=30"),
        ([start(lora_rank=8, learning_rate=1e-4, code={"data": "dddddd11"})], "lora_rank=8"),
        ([start(phi=True, clip_high=0.3, command="x --phi --clip-high=0.3")], "clip_high=0.3 phi=True"),
        ([start(model="/home/someone/runs/sft_large/final")], "model=sft_large/final"),
    ],
)
def test_other_experiments_are_told_apart(starts, name):
    write_run("a")
    write_run("b", *starts, seed=1)
    assert groups()[name] == ["b"] and len(groups()) == 2


@pytest.mark.parametrize(
    "starts",
    [
        [start(), start(11)],
        [start(), start(11, total_steps=40, logger=["wandb"], save_interval=1, server_port=8000, sync_timeout=9.0)],
        [start(total_steps=10), start(11)],
        [start(), start(11, learning_rate=1.0), start(11)],
        [start(), start(16, learning_rate=1.0), start(11)],
        [start(), start(21, learning_rate=1.0)],
        [start(model="./m/")],
    ],
)
def test_what_changed_no_step_splits_no_group(starts):
    write_run("a")
    write_run("b", *starts, seed=1)
    assert groups() == {"all": ["a", "b"]}


def test_the_interval_of_saving_counts_where_it_adds_syncs():
    write_run("a", sync_interval=5)
    write_run("b", sync_interval=5, save_interval=3, seed=1)
    assert groups() == {"save_interval=10": ["a"], "save_interval=3": ["b"]}


def test_a_raised_limit_counts_once_the_learning_rate_has_decayed():
    raised = start(total_steps=10, decay="linear"), start(11, decay="linear")
    write_run("a", decay="linear")
    write_run("b", *raised, seed=1, metrics=lambda step: {"learning_rate": 1.0})
    write_run("c", *raised, seed=2, metrics=lambda step: {"learning_rate": 1 - step / 20})
    assert groups() == {"total_steps=20": ["a", "b"], "total_steps=10→20@11": ["c"]}


def test_seeds_of_self_play_draw_their_own_data():
    for seed in (0, 1):
        write_run(f"{seed}", start(code={"data": f"{seed}"}, world="typed", graph=None), seed=seed)
    assert groups() == {"all": ["0", "1"]}


def test_older_starts_are_told_apart_by_their_commands_and_commits():
    write_run("a", old_start(0, "--learning-rate 1e-5"))
    write_run("b", old_start(0, "--learning-rate 0.00001 --no-phi --total-steps 10"), old_start(11, "--resume"), seed=1)
    write_run("c", old_start(0, "--learning-rate 2e-5"), old_start(11, "--resume --learning-rate=1e-5"), seed=2)
    write_run("d", old_start(0, ""), old_start(11, "--learning-rate 1e-5"), seed=3)
    write_run("e", old_start(0, ""), old_start(11, "--resume", commit="def"), seed=4)
    assert groups() == {
        "learning_rate=1e-05 commit=abc": ["a", "b"],
        "learning_rate=2e-05→1e-05@11 commit=abc": ["c"],
        "learning_rate=?→1e-05@11 commit=abc": ["d"],
        "learning_rate=1e-05 commit=abc→def@11": ["e"],
    }


def test_a_sweep_is_searched_and_all_that_is_left_out_is_named(capsys):
    for folder, seed, steps in [("x/seed_10", 10, 20), ("x/seed_2", 2, 20), ("y/z/again", 2, 5), ("y/new", 3, -1)]:
        write_run(f"sweep/{folder}", seed=seed, steps=steps)
    Path("sweep/x/seed_2.log").touch()
    Path("sweep/y/loop").symlink_to("..")
    Path("sweep/dead").mkdir()
    Path("sweep/dead/.lock").touch()
    report.main(["sweep", "sweep/x"])
    dead, new, again, _, row, *_ = capsys.readouterr().out.splitlines()
    assert dead.startswith("sweep/dead lacks") and new.startswith("sweep/y/new has logged no step")
    assert again == "sweep/y/z/again has the settings and the same seed, 2, as sweep/x/seed_2, and is left out"
    assert row.split() == ["all", "2,10", "20"]


# ---- Scores ----


@pytest.fixture
def sweep():
    for folder, clip, counts in [("clip=0.2", 0.2, (9, 10, 11)), ("clip=0.3", 0.3, (29, 30, 31))]:
        for seed, count in enumerate(counts):
            write_run(f"sweep/{folder}/seed_{seed}", seed=seed, clip_high=clip)
            write_evaluation(f"sweep/{folder}/seed_{seed}", 10, {"default": right(count)})
    return "sweep"


def test_groups_are_compared_over_seeds_and_problems(sweep, table):
    first, second = table(sweep)
    assert (first["score"], first["difference"], second["difference"]) == ("0.25", "", "0.5")
    assert first["counts"] == second["difference_counts"] == "seeds and problems" and not second["notes"]
    assert 0.3 < float(second["difference_low"]) < 0.4  # the seeds alone would give 0.44
    write_evaluation("sweep/clip=0.3/seed_0", 10, {"default": right(20)})
    write_evaluation("sweep/clip=0.3/seed_2", 10, {"default": right(40)})
    first, _ = table(sweep, "--baseline", "sweep/clip=0.3")
    assert first["difference"] == "-0.5" and float(first["difference_high"]) > 0
    _, second = table("sweep/clip=0.2/seed_0", "sweep/clip=0.3/seed_1")
    assert second["counts"] == second["difference_counts"] == "problems only"


def test_only_whole_evaluations_count_and_unlike_ones_are_named(sweep, table, capsys):
    write_run("sweep/other", start(code={"source": {"tasks/t.py": "1"}}, eval_samples=4))
    write_evaluation("sweep/other", 5, {"default": right(3, of=30), "extra": right(3)})
    write_evaluation("sweep/other", 20, {"default": right(2, of=2)}, logged=False)
    write_evaluation("sweep/clip=0.2/seed_0", 20, {"default": right(40)})
    first, _, other, extra, _ = table(sweep)
    assert first["step"] == "10" and "not all of its seeds have a score at step 20" in first["notes"]
    assert (other["score"], other["shared_problems"], other["difference"]) == ("0.1", "30", "-0.233333")
    assert other["difference_counts"] == "one side's seeds and problems" and extra["difference"] == ""
    said = capsys.readouterr().out
    assert "is at step 5, and the baseline at step 10" in said and "30 shared of 40 and 30" in said
    assert "as the baseline was: eval_samples=4 against 1, eval_temperature=1 against 0" in said
    assert {row["step"] for row in table(sweep, "--at", "7")} == {"5"}


def test_another_grader_is_named(table):
    for name in "ab":
        write_run(name, start(code={"source": {"tasks/t.py": name}}))
        write_evaluation(name, 20, {"default": right(3)})
    assert table(".")[1]["notes"].endswith("tasks/t.py=b against a")


def test_unpaired_scores_on_other_problems_are_named(table):
    for size in (10, 20):
        write_run(f"{size}", eval_size=size)
        write_evaluation(f"{size}", 20, {"a": right(3, of=size), "b": right(3, of=size)})
    *_, paired, mean = table(".")
    assert not paired["notes"] and mean["set"] == "all sets" and mean["notes"].endswith("eval_size=20 against 10")


def test_a_loss_gets_an_interval_over_seeds(table):
    for number, loss in enumerate([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]):
        write_run(f"{number}", seed=number, phi=number > 2, metrics=lambda _, loss=loss: {"eval/loss": loss})
    _, second = table(".")
    assert (second["measure"], second["difference"], second["difference_counts"]) == ("loss", "3", "seeds only")
    assert float(second["high"]) == pytest.approx(5 + 4.303 / 3**0.5, abs=1e-3)


@pytest.mark.parametrize("correct", [False, None])
def test_the_reward_shows_where_no_episode_is_right(table, capsys, correct):
    write_run("a")
    sets = {"judged": [(0.2, correct), (0.4, correct)] * 20, "hard": right(0)}
    metrics = write_evaluation("a", 20, sets) | {"eval/judged/reply_tokens": 12.5}
    judged, hard, _ = table("a")
    assert (judged["measure"], judged["score"], hard["measure"]) == ("reward", "0.3", "accuracy")
    assert "0.300 (reward, step 20)" in capsys.readouterr().out
    _, judged, hard = score_table(metrics, Path("a/eval/step_20.jsonl"), 1).splitlines()
    assert re.fullmatch(r"judged +40 .*0\.300 +0\.26\d to 0\.33\d +12\.5( +40)?[ -]*", judged) and "%" not in judged
    assert (" 12.5 " in judged and "40" in judged.partition("12.5")[2]) == (correct is None)
    assert "0.0% to 8.8%" in hard


def test_an_undecided_episode_is_counted_and_in_no_accuracy(table):
    write_run("a")
    write_evaluation("a", 20, {"default": [1, 0, (0.5, None), (0.5, None)]})
    (row,) = table("a")
    assert (row["score"], row["problems"]) == ("0.5", "2") and "2 undecided episodes" in row["notes"]


# ---- Labels and files ----


def test_a_label_belongs_to_one_group(sweep, table):
    rows = table(sweep, "--labels", "ε=0.3=sweep/clip=0.3", "low=clip_high=0.2", "--baseline", "ε=0.3")
    assert [(row["runs"], row["score"], row["baseline"]) for row in rows] == [
        ("low", "0.25", "ε=0.3"),
        ("ε=0.3", "0.75", "ε=0.3"),
    ]
    for labels, message in [
        (["low", "high"], "takes LABEL=FOLDER"),
        (["all=sweep"], "holds different experiments"),
        (["x=sweep/clip=0.2", "x=sweep/clip=0.3"], "x would pool different experiments"),
        (["x=sweep/clip=0.2/seed_0", "y=sweep/clip=0.2/seed_1"], "x and y are one group"),
        (["x=sweep/clip"], "is neither a folder"),
    ]:
        with pytest.raises(RunError, match=message):
            table(sweep, "--labels", *labels)


def test_text_stays_text_in_each_table(sweep, table):
    labels = ["--labels", "=SUM(A1);@B=sweep/clip=0.2", "[a]|<b>*_\n&%$#{}~^\\--β=sweep/clip=0.3"]
    first, _ = table(sweep, *labels, "--baseline", "sweep/clip=0.3")
    assert (first["runs"], first["difference"]) == ("'=SUM(A1);'@B", "-0.5")
    for name in ("new/table.md", "new/table.tex") * 2:  # a report replaces its own
        report.main([sweep, *labels, "--table", name])
    markdown, latex = Path("new/table.md").read_text(), Path("new/table.tex").read_text()
    assert r"| \[a\]\|\<b\>\*\_\\n\&%\$#{}\~^\\--β | 3 | 10 | 75.0 \[" in markdown
    row = r"{[}a]\textbar{}\textless{}b\textgreater{}{*}\_\textbackslash{}n\&\%\$\#\{\}\textasciitilde{}"
    assert row + r"\textasciicircum{}\textbackslash{}-{}-$\beta$ & 3 & 10 & 75.0 " in latex
    assert latex.endswith("\\\\\n\\bottomrule\n\\end{tabular}\n")


@pytest.mark.parametrize("name", ["own.pdf", "own.svg", "own.png", "own.md", "own.csv", "own.tex"])
def test_no_other_file_is_overwritten(name):
    write_run("a")
    Path(name).write_text("%PDF-1.5 /Creator (cleanrft report), which a paper has included")
    flag = "--picture" if Path(name).suffix in curves.OWN_FIGURES else "--table"
    with pytest.raises(RunError, match=f"{name} exists and is no report"):
        report.main(["a", flag, name])


@pytest.mark.parametrize(("name", "begins"), [("a.pdf", b"%PDF"), ("a.SVG", b"<?xml"), ("new/a.png", b"\x89PNG")])
def test_the_figure_has_the_format_of_its_name_and_may_be_replaced(name, begins):
    write_run("a")
    for _ in range(2):
        report.main(["a", "--picture", name])
    content = Path(name).read_bytes()
    assert content.startswith(begins)
    if begins == b"%PDF":
        assert b"/FontFile2" in content and b"/Type3" not in content and b"/MediaBox [ 0 0 234 " in content


def test_the_figure_fits_a_column_and_runs_along_sums():
    def curve(tokens):
        return [{"step": step, "eval/accuracy": 0.5, "tokens/sampled": tokens * bool(step)} for step in range(3)]

    lines = {f"setting={number} " * 9: [curve(10), curve(30)] for number in range(4)}
    with matplotlib.style.context(curves.STYLE):
        figure = curves.draw(lines, ["eval/accuracy"], "step", None)
        figure.draw_without_rendering()
    (axes,), legend = figure.axes, figure.legends[0].get_window_extent()
    assert 0 < legend.x0 < legend.x1 < 3.25 * figure.dpi and 0 < legend.y0 < legend.y1 < axes.get_tightbbox().y0
    assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} <= {7, 8, 9}
    assert all(tick == int(tick) for tick in axes.get_xticks()) and len({one.get_marker() for one in axes.lines}) == 4
    assert list(curves.draw(lines, ["eval/accuracy"], "tokens", None).axes[0].lines[0].get_xdata()) == [0, 20, 40]
    with pytest.raises(RunError, match="--x time adds up time/step"):
        curves.draw(lines, ["eval/accuracy"], "time", None)
