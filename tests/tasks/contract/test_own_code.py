"""Ordinary code in a task file, which must not ruin a run."""

import support
from scripted_engine import play, write_task

TASK = """
    import asyncio, multiprocessing, time

    def generate_rows():
        return [{"number": number} for number in range(20)]

    class Environment:
        def __init__(self, row):
            self.number = row.get("number")

        def prompt(self):
            return [{"role": "user", "content": f"Number {self.number}"}]

        def reward(self):
"""
CANCELLED = """
            raise asyncio.CancelledError
"""
ENDS_CHILDREN = """
            with multiprocessing.Pool(1) as pool:
                pool.apply(len, ("a",))
            child = multiprocessing.Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            return child.exitcode
"""


def test_an_episode_that_dies_of_a_base_exception_fails(chat, tmp_path):
    episode, _ = play(chat, write_task(tmp_path, TASK + CANCELLED), ["done"])
    assert episode.failed and "CancelledError" in episode.info["error"]


def test_a_signal_ends_a_tasks_child_process_and_not_the_run(launch, tmp_path):
    flags = f"--task {write_task(tmp_path, TASK + ENDS_CHILDREN)} --total-steps 1 --eval-interval 0"
    launch(flags + " --max-response-tokens 40 --max-concurrent-episodes 1", script="grpo_multistep.py").succeeds()
    step = support.read_jsonl(tmp_path / "run/metrics.jsonl")[1]
    assert (step["reward/mean"], step["episodes/failed"]) == (-15, 0)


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
