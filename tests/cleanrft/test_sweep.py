import json
import os
import shlex
import signal
import subprocess
import sys
import uuid

import psutil
import pytest
import support
from support import ROOT, read_jsonl, wait_until, without_timings

from cleanrft import __main__ as command
from cleanrft import sweep
from cleanrft.sweep import pool, records, slots
from runtime.engine.servers import LAUNCHER_VARIABLES
from utils import redaction
from utils.errors import RunError

# Treats its folder as a recipe does, and starts at once. It waits after each step while the file `hold` exists.
STAND_IN = """
import argparse, json, os, pathlib, sys, time
import helper

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--config", "--learning-rate", "--model", "--group-size", "--rollout", "--num-engines", "--server-port"):
    parser.add_argument(flag)
for flag in ("--task-args", "--server-url", "--dataset", "--mail-cache"):
    parser.add_argument(flag, nargs="*")
for flag, default in (("--seed", 0), ("--total-steps", 2), ("--save-interval", 1), ("--fail-at", 0)):
    parser.add_argument(flag, type=int, default=default)
for flag in ("--resume", "--step-norm"):
    parser.add_argument(flag, action=argparse.BooleanOptionalAction)
parser.add_argument("--output-dir", type=pathlib.Path)
args = parser.parse_args()
folder = args.output_dir
folder.mkdir(parents=True, exist_ok=True)
saved = len(list(folder.glob("checkpoints/step_*")))
assert saved or not (folder / "final").exists()
print(sys.argv)
start = {"step": saved, "cores": sorted(os.sched_getaffinity(0)), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
with open("starts.jsonl", "a") as starts:
    print(json.dumps(vars(args) | start | {"run": "/".join(folder.parts[-2:])}, default=str), file=starts)
for step in range(saved + 1, args.total_steps + 1):
    if step == args.fail_at:
        sys.exit("error: out of memory\\nTo continue, resume.")
    with (folder / "metrics.jsonl").open("a") as metrics:
        print(json.dumps({"step": step, "eval/accuracy": step / 10}), file=metrics)
    if args.save_interval:
        (folder / f"checkpoints/step_{step}").mkdir(parents=True)
    while os.path.exists("hold"):
        time.sleep(0.05)
(folder / "final").mkdir(exist_ok=True)
"""
# Stands in for accelerate, which takes seconds to import.
LAUNCHER = """
import subprocess, sys
print("launched with", *sys.argv[1:sys.argv.index("train.py")])
sys.exit(subprocess.run([sys.executable, *sys.argv[sys.argv.index("train.py"):]]).returncode)
"""
QUICK_SWEEP = (
    "import sys; from cleanrft import __main__ as command; "
    "command.LAUNCHER[1:] = ['launcher.py']; sys.argv[0:1] = ['cleanrft', 'sweep']; command.main()"
)
SECRET = "sk-0123456789abcdef"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in records its affinity")


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"train.py": STAND_IN, "helper.py": "", "launcher.py": LAUNCHER}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "preset.yaml").write_text("group_size: 8\ntotal_steps: 2\n")
    for module in (sweep, slots):
        monkeypatch.setattr(module, "LAUNCHER", [sys.executable, "launcher.py"])
    monkeypatch.setattr(slots.torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(redaction, "_known", {})
    return tmp_path


def take_starts(place):
    """Those since the last call, by run."""
    path = place / "starts.jsonl"
    starts = read_jsonl(path) if path.exists() else []
    path.unlink(missing_ok=True)
    return {start["run"]: start for start in starts}


@pytest.fixture
def run(place):
    def run_sweep(flags="", launcher_flags=""):
        sweep.main(shlex.split(f"{launcher_flags} train.py --output-dir out {flags}"))
        return take_starts(place)

    return run_sweep


@pytest.fixture
def printed(run, capsys):
    def commands(flags, launcher_flags=""):
        assert run(f"{flags} --print-commands", launcher_flags) == {}
        return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]

    return commands


@pytest.fixture
def start(place):
    """A sweep as a program. `processes` finds all that any of them has started."""
    mark = uuid.uuid4().hex
    env = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    env |= {"TEST_MARK": mark, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}

    def processes():
        return [one for one in psutil.process_iter(["environ"]) if (one.info["environ"] or {}).get("TEST_MARK") == mark]

    def start_sweep(words):
        with (place / "sweep.log").open("a") as log:
            return subprocess.Popen(words, env=env, stdout=log, stderr=log, start_new_session=True)

    start_sweep.processes = processes
    yield start_sweep
    for process in processes():
        process.kill()


def value_of(words, flag):
    return words[words.index(flag) + 1]


def test_a_sweep_runs_each_once_and_then_only_what_is_new(run, place, capsys):
    starts = run("--grid learning-rate 1e-5 3e-5 --model 'my model'")
    assert {name: (one["learning_rate"], one["model"]) for name, one in starts.items()} == {
        "learning-rate_1e-5/seed_0": ("1e-5", "my model"),
        "learning-rate_3e-5/seed_0": ("3e-5", "my model"),
    }
    assert "--learning-rate" in (place / "out/learning-rate_1e-5/seed_0/console.log").read_text()
    output = capsys.readouterr().out
    assert "learning-rate_3e-5/seed_0 is done: step 2  eval/accuracy 0.2" in output
    assert output.endswith("cleanrft report out\n")
    starts = run("--grid learning-rate 1e-5 --model 'my model' --seeds 0 1")
    assert {name: one["seed"] for name, one in starts.items()} == {"learning-rate_1e-5/seed_1": 1}


def test_a_further_grid_reuses_the_runs_that_had_its_value(run):
    run("--config preset.yaml --grid learning-rate 1")
    assert list(run("--config preset.yaml --grid learning-rate 1 --grid group-size 4 8")) == [
        "group-size_4+learning-rate_1/seed_0"
    ]
    assert run("--config preset.yaml --grid group-size 4 8 --grid learning-rate 1") == {}


def test_every_kind_of_value_reaches_its_command_and_a_safe_folder(printed, place):
    grids = """--grid step_norm true false --grid task-args '[a=1, "ops=+,-"]' "it's {1, 2}" """
    commands = printed(grids + "--setting base --setting big group-size=16 'model=org/a b' --rollout=auto")
    assert len({value_of(words, "--output-dir") for words in commands}) == len(commands) == 8
    assert commands[0][2:-5] == ["train.py", "--rollout=auto", "--step-norm", "--task-args", "a=1", "ops=+,-"]
    assert commands[-1][4:8] == ["--group-size", "16", "--model", "org/a b"]
    assert commands[-1][8:-5] == ["--no-step-norm", "--task-args", "it's {1, 2}"]
    assert value_of(commands[0], "--output-dir").startswith("out/base+step-norm_true+task-args_a-1-ops-")
    assert all(words[-1] == "--resume" for words in commands) and not (place / "out").exists()

    values = ["a/b", "a-b", "a b", "../..", "", "x" * 300 + "1", "1" + "x" * 300, "ü", "ö", "$(touch x)"]
    names = [value_of(words, "--output-dir").split("/") for words in printed(f"--grid model {shlex.join(values)}")]
    assert len({name for _, name, _ in names}) == len(values)
    assert all(shlex.quote(name) == name and len(name) < 100 for _, name, _ in names)


def test_an_installed_recipe_and_preset_are_found_and_stay_out_of_the_commands(capsys):
    flags = "--output-dir out --grid config configs/grpo_multistep/demo.yaml preset.yaml --print-commands"
    sweep.main(shlex.split(f"--config_file configs/accelerate/cpu.yaml grpo_multistep {flags}"))
    first, second = map(shlex.split, capsys.readouterr().out.splitlines())
    assert first[2:5] == ["--config_file", str(ROOT / "configs/accelerate/cpu.yaml"), str(ROOT / "grpo_multistep.py")]
    assert value_of(first, "--config") == str(ROOT / "configs/grpo_multistep/demo.yaml")
    assert value_of(second, "--config") == "preset.yaml"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--setting a --setting b lerning-rate=1", "has no flag --lerning-rate"),
        ("--grid learning-rate=1,2", "as in --grid group-size 4 8"),
        ("--grid model a A", "model_a is given twice"),
        ("--grid model a --setting one model=b", "model is given twice"),
        ("--grid task-args '[a, [b]]'", "no list of words"),
        ("--setting ../up", "--setting takes a name"),
        ("--grid seed 1 2", "use --seeds"),
        ("--seeds 1 1", "must differ"),
        ("--config missing.yaml", "no such file"),
        ("--jobs 0", "at least 1"),
        ("--jobs 100000", "needs as many cores"),
        ("--gpus-per-run 1", "needs 1 GPUs of 0"),
        ("--model 'a\nb' --print-commands", "line break"),
    ],
)
def test_a_mistake_is_named_before_any_run_starts(run, place, flags, message):
    with pytest.raises(RunError, match=message):
        run(flags)
    assert not take_starts(place)


def test_a_sweep_option_before_the_recipe_is_refused(run):
    with pytest.raises(RunError, match="takes no --jobs"):
        run(launcher_flags="--jobs 2")


def test_a_changed_experiment_is_refused_by_name_until_it_is_accepted(run, place, capsys):
    (place / "rows.csv").write_text("a")
    flags = "--config preset.yaml --task-args rows=rows.csv --learning-rate 1e-5"
    run(flags)
    assert run(f"{flags} --learning-rate 0.00001 --group-size 8") == {}
    for more, message in {
        "--learning-rate 1 --seeds 5": "learning-rate was 1e-5 and is now 1",
        "--no-step-norm --print-commands": "step-norm was not given and is now false",
        "--total-steps 1": "total-steps was 2 and is now 1",
    }.items():
        with pytest.raises(RunError, match=message):
            run(f"{flags} {more}")
    for name, added, message in [
        ("preset.yaml", "model: other", "model was not given and is now other"),
        ("train.py", "# edited", "train.py has been edited"),
        ("helper.py", "# edited", "helper.py has been edited"),
        ("rows.csv", "b", "rows.csv has been edited"),
    ]:
        (place / name).write_text((place / name).read_text() + added)
        with pytest.raises(RunError, match=message):
            run(flags)
    assert run(f"{flags} --accept-changes") == {}
    assert "stays as it is, though model was not given" in capsys.readouterr().out
    assert run(flags) == {}


@pytest.mark.parametrize("changed", ["train.jsonl", "more/added.jsonl"])
def test_a_changed_folder_of_data_is_refused_and_a_cache_is_not(run, place, changed):
    for folder in ("rows/more", "cache"):
        (place / folder).mkdir(parents=True)
    (place / "rows/train.jsonl").write_text("a")
    flags = "--config preset.yaml --dataset rows --mail-cache cache"
    run(flags)
    (place / "cache/mail.db").write_text("written by a run")
    assert run(flags) == {}
    (place / "rows" / changed).write_text("b")
    with pytest.raises(RunError, match="rows has been edited"):
        run(flags)


def test_a_raised_limit_extends_each_run_or_starts_one_without_checkpoints_again(run, place):
    run("--config preset.yaml --grid save-interval 0 1")
    starts = run("--config preset.yaml --grid save-interval 0 1 --total-steps 3")
    assert [one["step"] for one in starts.values()] == [0, 2]
    for name in starts:
        assert [step["step"] for step in read_jsonl(place / "out" / name / "metrics.jsonl")] == [1, 2, 3]
    assert (place / "out/save-interval_0/seed_0/earlier_final").is_dir()


def test_a_run_that_was_killed_after_its_model_is_not_trained_again(run, place):
    run("--grid save-interval 0 1")
    for record in place.glob("out/*/*/sweep.json"):
        record.write_text(record.read_text().replace('"done"', '"started"'))
    assert {name: one["step"] for name, one in run("--grid save-interval 0 1").items()} == {"save-interval_1/seed_0": 2}


def test_a_failure_ends_no_other_run_and_can_be_mended(run, place, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        run("--setting bad fail-at=2 --setting good")
    assert capsys.readouterr().out.splitlines()[-4:-1] == [
        "1 of 2 runs are done.",
        "bad/seed_0 failed with exit code 1. Its log is out/bad/seed_0/console.log",
        "  error: out of memory",
    ]
    take_starts(place)
    assert {name: one["step"] for name, one in run("--setting bad --setting good").items()} == {"bad/seed_0": 1}
    assert "goes on, though fail-at was 2 and is now not given" in capsys.readouterr().out


def test_a_preset_that_breaks_meanwhile_fails_only_the_runs_that_have_not_started(run, place, capsys):
    (place / "helper.py").write_text("import os, sys\nif '--config' in sys.argv: os.remove('preset.yaml')")
    with pytest.raises(SystemExit, match=r"^1$"):
        run("--setting a config=preset.yaml --setting b config=preset.yaml --setting c")
    assert list(take_starts(place)) == ["a/seed_0", "c/seed_0"]
    assert "b/seed_0 could not start: preset.yaml: no such file" in capsys.readouterr().out


def test_a_run_of_a_printed_command_is_taken_over_only_on_request(run, printed):
    (words,) = printed("")
    subprocess.run(words, check=True)
    with pytest.raises(RunError, match="no sweep has recorded"):
        run()
    assert run("--accept-changes")["default/seed_0"]["step"] == 2


def test_no_secret_is_stored_named_or_printed(run, place, capsys, monkeypatch):
    flags = f"--grid task-args '[n=1, api_key={SECRET}]'"
    (one,) = run(flags).values()
    assert one["task_args"] == ["n=1", f"api_key={SECRET}"]
    assert run(flags.replace(SECRET, "sk-another-one")) == {}
    with pytest.raises(RunError, match="export it"):
        run(f"{flags} --print-commands")
    stored = [str(path) + (path.read_text() if path.is_file() else "") for path in (place / "out").rglob("*")]
    assert SECRET not in "".join(stored) + capsys.readouterr().out

    monkeypatch.setenv("MY_KEY", SECRET)
    assert run(flags) == {}
    capsys.readouterr()
    run(f"{flags} --print-commands")
    line = capsys.readouterr().out
    subprocess.run(line, shell=True, check=True)
    assert SECRET not in line and take_starts(place)[one["run"]]["task_args"] == one["task_args"]


@pytest.fixture
def two_cores():
    """A worker of xdist is pinned to its share of the cores, and its parent has them all."""
    own, of_parent = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
    if len(of_parent) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, of_parent)
    yield
    os.sched_setaffinity(0, own)


def test_runs_at_once_get_their_own_cores_ports_and_fake_gpus(two_cores, run, place, monkeypatch):
    monkeypatch.setattr(slots.torch.cuda, "device_count", lambda: 7)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2,1")
    first, second = sorted(
        run("--setting alone --setting served rollout=server num-engines=2 --gpus-per-run 3").values(),
        key=lambda one: one["run"],
    )
    assert (first["gpus"], second["gpus"]) == ("7,6,5", "4,3,2")
    assert not set(first["cores"]) & set(second["cores"])
    for one, ranks in ((first, "--multi_gpu --num_processes 3"), (second, "--num_processes 1")):
        log = (place / "out" / one["run"] / "console.log").read_text()
        assert f"launched with {ranks} --gpu_ids all --main_process_port 0" in log
    for flags, message in {
        "--jobs 8": "needs 8 GPUs of 7",
        "--jobs 2 --rollout server --num-engines 3": "give --gpus-per-run 4 or more",
        "--jobs 2 --server-port 8000": "need free ports",
        "--jobs 2 --server-url http://127.0.0.1:1": "mix their weights",
    }.items():
        with pytest.raises(RunError, match=message):
            run(flags)


def test_a_judge_takes_gpus_and_the_users_ranks_stand(printed):
    assert value_of(printed("--gpus-per-run 4 --judge-model j")[0], "--num_processes") == "3"
    assert printed("--gpus-per-run 4", "--num_processes 2")[0][2:5] == ["--num_processes", "2", "train.py"]


def test_the_command_leaves_the_gpus_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match=r"^0$"):
        command.use_tool("sweep", ["--help"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"


def test_progress_has_the_latest_of_each_score(place):
    steps = [{"step": 0, "eval/accuracy": 0.25, "loss": 1}, {"step": 1, "loss": None}]
    (place / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps) + '{"step": 2, "lo')
    assert pool.progress(place) == "step 1  eval/accuracy 0.25 (step 0)  loss not finite"


def test_a_second_sweep_in_the_folder_is_refused(run, place):
    with records.claim(place / "out"), pytest.raises(RunError, match="another sweep is running"):
        run()


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_leaves_no_process_and_the_same_command_goes_on(start, run, place, name):
    number = signal.Signals[name]
    (place / "hold").touch()
    words = ["env", "--default-signal", sys.executable, "-c", QUICK_SWEEP, "train.py", "--output-dir", "out"]
    first = start([*words, "--seeds", "0", "1"])
    wait_until(lambda: "default/seed_0  step 1  eval/accuracy 0.1" in (place / "sweep.log").read_text(), "progress")
    wait_until((place / "out/default/seed_0/checkpoints/step_1").exists, "a checkpoint")
    os.killpg(first.pid, number)
    assert first.wait(60) == (-number if name == "SIGKILL" else 128 + number)
    with pytest.raises(RunError, match="model was not given"):  # by now it has waited for the first one's runs
        run("--seeds 0 1 --model other")
    wait_until(lambda: not start.processes(), "all processes to end", 60)
    (place / "hold").unlink()
    assert [one["step"] for one in run("--seeds 0 1").values()] == [1, 0]


def test_under_nohup_a_hang_up_changes_nothing(start, place):
    (place / "hold").touch()
    first = start(["nohup", sys.executable, "-c", QUICK_SWEEP, "train.py", "--output-dir", "out"])
    wait_until((place / "starts.jsonl").exists, "the run to start")
    os.killpg(first.pid, signal.SIGHUP)
    (place / "hold").unlink()
    assert first.wait(60) == 0 and (place / "out/default/seed_0/final").is_dir()


def test_a_killed_sweep_of_a_real_recipe_matches_an_unbroken_run(start, place, tiny):
    flags = f"--task {support.NOISY_TASK} --max-model-len 1024 --save-interval 1 --total-steps 6"
    words = [sys.executable, "-m", "cleanrft", "sweep", "grpo_multistep", *support.small_run(tiny, "out", flags)]
    killed = place / "out/default/seed_0"
    first = start(words)
    wait_until(lambda: any(killed.glob("checkpoints/step_*")) or first.poll() is not None, "a checkpoint")
    first.kill()
    first.wait()
    assert start(words).wait(600) == 0, (place / "sweep.log").read_text()
    wait_until(lambda: not start.processes(), "all processes to end", 60)
    assert "Resuming from" in (killed / "console.log").read_text()
    assert start([*words, "--output-dir", "whole"]).wait(600) == 0
    whole = place / "whole/default/seed_0"
    assert without_timings(read_jsonl(killed / "metrics.jsonl")) == without_timings(read_jsonl(whole / "metrics.jsonl"))
    assert (killed / "final/model.safetensors").read_bytes() == (whole / "final/model.safetensors").read_bytes()
