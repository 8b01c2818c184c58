"""Ordinary code in a task file, which must not ruin a run. The files are in tests/faults/tasks."""

import gc
import shutil
import sys
import threading

import psutil
import pytest
import support
from scripted_engine import RepeatingEngine, load_tasks, play, player, write_task

import grpo_multistep as grpo
from utils.errors import RunError

FAULTS = support.ROOT / "tests/faults/tasks"
TASK = """
    import asyncio, multiprocessing, os, subprocess, sys, threading, time

    released = threading.Event()
    closed = []

    def generate_rows():
        return [{"n": n} for n in range(20)]

    class Environment:
        def __init__(self, row):
            self.n, self.thread = row["n"], threading.current_thread()

        def prompt(self):
            return [{"role": "user", "content": f"Number {self.n}"}]

        def close(self):
            closed.append(threading.current_thread() is self.thread)

"""


def calls_t(prompt):
    return "done" if "tool_response" in prompt else '<tool_call>{"name": "t", "arguments": {"x": 1}}</tool_call>'


def task_module():
    return sys.modules["task"]


def failed(episodes):
    return [episode for episode in episodes if episode.failed]


def test_an_episode_that_dies_of_a_base_exception_fails_alone(chat):
    play_step = player(chat, FAULTS / "base_exception.py", reply=lambda prompt: "odd" if "r 0" in prompt else "even")
    episodes = play_step(2)
    assert [episode.error for episode in episodes[:2]] == ["CancelledError: "] * 2
    assert [episode.reward for episode in episodes[2:]] == [-1, -1]


@pytest.mark.parametrize("flags", ["", "--debug"])
@pytest.mark.parametrize(("name", "reward"), [("math_verify_try", 1), ("alarm", 0)])
def test_a_reward_that_sets_an_alarm_gives_its_right_score(chat, name, reward, flags):
    assert play(chat, FAULTS / f"{name}.py", ["done"], flags, row={"n": 1})[0].reward == reward


@pytest.mark.parametrize(
    "member",
    [
        "def step(self, reply):\n            signal.alarm(5)\n        reward = lambda self: 1",
        "def step(self, reply):\n            signal.signal(signal.SIGALRM, handler=print)\n        reward = step",
        "async def reward(self):\n            await asyncio.to_thread(signal.alarm, 5)",
        "def reward(self):\n            ThreadPoolExecutor().submit(signal.alarm, 5).exception()",
    ],
)
def test_where_an_alarm_cannot_work_the_message_says_what_does(chat, tmp_path, member):
    source = f"{TASK}        {member}\n    import signal\n    from concurrent.futures import ThreadPoolExecutor\n"
    with pytest.raises(RunError, match=r"signals work only in the main thread.*may_run_twice"):
        play(chat, write_task(tmp_path, source), ["done"], row={"n": 1})


def test_a_coroutine_that_exits_fails_its_own_episode(chat):
    play_step = player(chat, FAULTS / "async_exit.py")
    assert [episode.error for episode in failed(play_step(4))] == ["SystemExit: 1"]
    assert not failed(play_step(4))


@pytest.mark.slow
def test_a_coroutine_that_blocks_its_loop_fails_its_own_episode(chat):
    play_step = player(chat, FAULTS / "async_block.py", "--rollout-timeout 2")
    (blocked,) = failed(play_step(8))
    assert "--rollout-timeout" in blocked.error and "time.sleep(10_000)" in blocked.info["traceback"]
    assert blocked.info["hung"] and not failed(play_step(4))


@pytest.mark.slow
def test_endless_loops_are_ended(chat):
    episodes = player(chat, FAULTS / "busy_four.py", "--rollout-timeout 3")(14)
    assert len(failed(episodes)) == 4 and not any("hung" in episode.info for episode in episodes)
    assert not any("busy_four" in frame.f_code.co_filename for frame in sys._current_frames().values())


def test_the_process_that_an_overdue_episode_waits_for_is_ended(chat):
    episodes = player(chat, FAULTS / "subproc.py", "--rollout-timeout 1")()
    assert len(failed(episodes)) == 2 and not any("hung" in episode.info for episode in episodes)
    assert "sleep" not in [child.name() for child in psutil.Process().children()]


@pytest.mark.slow
def test_a_thread_that_cannot_be_ended_is_counted_and_shown(train, tmp_path, capsys):
    source = TASK + "        def reward(self):\n            return released.wait(600)\n"
    flags = "--rollout-timeout 0.5 --total-steps 1 --tasks-per-step 1 --eval-interval 0"
    step = train(f"--task {write_task(tmp_path, source)} {flags}")[1]
    task_module().released.set()
    assert step["episodes/hung"] == step["episodes/failed"] == 4
    output = capsys.readouterr().out
    assert "the code of 4 episodes could not be ended" in output and "released.wait(600)" in output


def test_plain_code_shares_one_thread_from_start_to_close(chat, tmp_path):
    source = TASK + "        def reward(self):\n            return threading.current_thread() is self.thread\n"
    assert [episode.reward for episode in player(chat, write_task(tmp_path, source))(2)] == [1] * 4
    assert task_module().closed == [True] * 4
    assert [episode.reward for episode in player(chat, FAULTS / "agent_sqlite.py")()] == [1, 1]


def test_an_async_tool_runs_in_another_thread_and_its_error_says_so(chat):
    (episode, _) = player(chat, FAULTS / "tool_sqlite_async.py", reply=calls_t)()
    assert episode.reward == 1 and "same thread" in episode.info["tool_error"]


def test_a_tool_that_exits_gives_an_error_observation(chat):
    (episode, _) = player(chat, FAULTS / "tool_exit.py", reply=calls_t)()
    assert episode.reward == 1 and "error: SystemExit: 1" in episode.messages[-2]["content"]


def test_all_calls_of_to_thread_run_at_once(chat, tmp_path):
    source = (FAULTS / "tool_to_thread.py").read_text().replace("time.sleep, 1", "meeting.wait, 60")
    source += "\nimport threading\nmeeting = threading.Barrier(64)\n"
    episodes = player(chat, write_task(tmp_path, source), reply=calls_t)(32)
    assert [episode.info["tools"] for episode in episodes] == [{"calls": 1, "errors": 0, "cut": 0}] * 64


def test_where_most_tool_calls_fail_the_warning_shows_their_error(train, chat, monkeypatch, capsys):
    engine = RepeatingEngine(chat, lambda prompt: calls_t(""))
    engine.load_weights = list
    monkeypatch.setattr(grpo, "start_engine", lambda *_: engine)
    train(f"--task {FAULTS / 'tool_exit.py'} --max-response-tokens 100 --total-steps 1 --eval-interval 0")
    output = capsys.readouterr().out
    assert "36 of 36 tool calls failed, most often with: error: SystemExit: 1" in output
    assert "--group-size" not in output and "--max-turns" not in output


@pytest.mark.slow
def test_threads_and_descriptors_stay_level_while_episodes_raise_hang_and_are_cut_off(chat, tmp_path):
    source = TASK + (
        "        async def reward(self):\n"
        "            if self.n % 4 == 1:\n"
        "                await asyncio.sleep(600)\n"
        "            return 1 / (self.n % 4)\n"
    )
    long_reply = "word " * 200
    play_step = player(chat, write_task(tmp_path, source), "--rollout-timeout 0.3", lambda _: long_reply)
    play_step(4)
    gc.collect()
    before = set(threading.enumerate()), psutil.Process().num_fds()
    for _ in range(8):
        episodes = play_step(4)
        assert len(failed(episodes)) >= 4 and all(episode.truncated for episode in episodes if episode.turns)
    support.wait_until(lambda: set(threading.enumerate()) <= before[0], "the episodes' threads to end", seconds=10)
    assert psutil.Process().num_fds() <= before[1]


def test_a_counter_named_step_is_no_method_and_correct_may_be_one(chat, tmp_path):
    source = """
        class Environment:
            def __init__(self, row):
                self.step = 0

            def prompt(self):
                return [{"role": "user", "content": "Go."}]

            def reward(self):
                return 1.0

            def correct(self):
                return False
    """
    episode, _ = play(chat, write_task(tmp_path, source), ["done"])
    assert (episode.reward, episode.correct) == (1, False)


# ---- What is no fault of the task ----


def test_an_error_of_the_engine_or_of_the_scripts_play_ends_the_run(chat, tmp_path, monkeypatch):
    task = write_task(tmp_path, TASK + "        def reward(self):\n            return 1\n")
    with pytest.raises(ZeroDivisionError):
        player(chat, task, reply=lambda prompt: 1 / 0)()
    with pytest.raises(IndexError):
        play(chat, task, replies=[], row={"n": 1})
    monkeypatch.setattr(grpo, "Request", None)
    with pytest.raises(TypeError):
        player(chat, task)()


def test_an_episode_has_no_reward_until_play_sets_one(chat, tmp_path, monkeypatch):
    async def forgetful(args, engine, task, episode, sample, temperature):
        async with task.open(episode) as env:
            env.n += 10  # the task's own attribute
            episode.info["seen"] = env.own.n

    monkeypatch.setattr(grpo, "play", forgetful)
    (episode, _) = player(chat, write_task(tmp_path, TASK + "        def reward(self):\n            return 1\n"))()
    assert episode.failed and episode.info["seen"] == 10


def test_with_debug_the_stack_reaches_play_and_no_limit_fires(chat, tmp_path):
    source = TASK + (
        "        def reward(self):\n"
        "            asyncio.run(asyncio.sleep(0.3))\n"
        "            import traceback\n"
        "            return ('play' in [frame.name for frame in traceback.extract_stack()]) + len(closed)\n"
    )
    episodes = player(chat, write_task(tmp_path, source), "--debug --rollout-timeout 0.1 --episode-timeout 0.1")(2)
    assert [episode.reward for episode in episodes] == [1, 2, 3, 4]  # one at a time


# ---- The files beside the task, and resuming ----


def test_a_neighbour_with_a_name_of_ours_is_named(chat):
    with pytest.raises(RunError, match=r"the `utils` in .*sib_utils cannot be imported, since cleanrft or a library"):
        load_tasks(chat, f"--task {FAULTS / 'sib_utils/task.py'}")


def test_a_resume_refuses_other_arguments_for_rows_that_hold_objects(train):
    flags = f"--task {FAULTS / 'object_rows.py'} --eval-interval 0 --resume"
    train(f"{flags} --total-steps 1")
    with pytest.raises(RunError, match=r"cannot resume.*task_args was \[\] and is now \['topic=dogs'\]"):
        train(f"{flags} --total-steps 2 --task-args topic=dogs")


def test_a_resume_says_that_a_neighbour_was_edited_and_keeps_a_copy(train, tmp_path, capsys):
    folder = shutil.copytree(FAULTS / "edit", tmp_path / "edit")
    flags = f"--task {folder / 'task.py'} --eval-interval 0 --resume"
    train(f"{flags} --total-steps 1")
    (folder / "helpers.py").write_text("def score(reply):\n    return 7\n")
    train(f"{flags} --total-steps 2")
    del sys.modules["helpers"]
    assert "helpers.py has been edited" in capsys.readouterr().out
    assert "100" in (tmp_path / "run/source/tasks/helpers.py").read_text()
    assert "return 7" in (tmp_path / "run/source/from_step_2/tasks/helpers.py").read_text()


def with_tool(folder, body):
    tool = f"""        @property
        def tools(self):
            return [self.t]

        def t(self, x: int):
            '''A tool.

            Args:
                x: Any number.
            '''
            {body}

        def step(self, reply):
            return "and " + os.environ["SHOP_API_KEY"] if reply == "more" else None

        def reward(self):
            return 1
"""
    return write_task(folder, TASK + tool)


def test_the_model_sees_no_secret_of_a_result_or_an_observation(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k7Qp2mZx91LbT0aa")
    task = with_tool(tmp_path, 'return {"key": os.environ["SHOP_API_KEY"]}')
    episode = play(chat, task, [calls_t(""), "more", "done"], row={"n": 1})[0]
    seen = chat.decode(episode.tokens)
    assert "k7Qp2mZx91LbT0aa" not in seen and seen.count("<hidden:SHOP_API_KEY>") == 2


def test_a_long_error_of_a_tool_keeps_its_end(chat, tmp_path):
    task = with_tool(tmp_path, 'raise RuntimeError("Traceback" + " frame" * 500 + " no such table")')
    episode = play(chat, task, [calls_t(""), "done"], row={"n": 1})[0]
    error = episode.info["tool_error"]
    assert "Traceback" in error and error.endswith("no such table") and len(error) < 400
