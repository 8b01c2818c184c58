"""Each published figure, with the claim that a rerun must bear out. Its commands are those of its stored results."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.tables import PROVENANCE, Result

Check = Callable[[list[Result]], bool]


class Figure(NamedTuple):
    claim: str
    holds: Check
    results: str  # their names in benchmarks/results
    tables: str  # the functions of tables.py that show them
    minutes: int
    small: str = ""  # flags for the smallest size, if that is less
    needs: str = ""


def scores(result: Result) -> list[float]:
    return list(result["eval/accuracy"].values())


def gains(points: float) -> Check:
    return lambda results: all(100 * (scores(result)[-1] - scores(result)[0]) >= points for result in results)


def is_judged(results: list[Result]) -> bool:
    steps = [result["steps"] for result in results]
    return all(max(own["episodes/discarded"]) <= 0.2 and min(own["groups/flat"]) < 1 for own in steps)


def fits_under_its_logits(results: list[Result]) -> bool:
    long = cases(results[0])[-1]
    return max(long["chain"], long["exact KL"]) < long["one copy of all logits"]


def services_keep_up(results: list[Result]) -> bool:
    rows = cases(results[0])
    in_time = all(row["seconds"] <= 3 * row["ideal seconds"] for row in rows if "seconds" in row)
    return in_time and not any(row["failed or lost"] or row["graded after an error"] for row in rows)


def passes_its_checks(results: list[Result]) -> bool:
    return all(check["holds"] for result in results for check in result["checks"] if check["kind"] != "control")


def intervals_include_zero(results: list[Result]) -> bool:
    intervals = re.findall(r"\((\S+) to (\S+)\)", str(results[0]["facts"]))
    return bool(intervals) and all(float(low) <= 0 <= float(high) for low, high in intervals)


def learning(claim: str, holds: Check, results: str, minutes: int, needs: str = "", small: str = "") -> Figure:
    return Figure(claim, holds, results, "learning", minutes, small or "--total-steps 1 --eval-size 4", needs)


def experiment(claim: str, result: str, minutes: int, needs: str = "") -> Figure:
    return Figure(claim, passes_its_checks, result, "arms checks", minutes, needs=needs)


def speed(workload: str, ratio: float, minutes: int, needs: str) -> Figure:
    claim = f"A step of `{workload}` is {ratio:g} times as fast as TRL's with its defaults, or more."
    small = "--steps 2 --prompts 1"
    return Figure(claim, lambda runs: runs[0]["speedup"] >= ratio, f"speed_{workload}", "speed", minutes, small, needs)


def cases(result: Result) -> list[dict[str, float]]:
    return [case for name, case in result.items() if name not in PROVENANCE]


def column(name: str, holds: Callable[[list[float]], bool]) -> Check:
    """A check of one column of a table of cases."""
    return lambda results: holds([case[name] for case in cases(results[0])])


FIGURES = {
    "demo": learning("`make demo` gains 50 points.", gains(50), "demo_seed_0 demo_seed_1 demo_seed_2", 11),
    "sql": experiment("The SQL agent ends at 75% or more on every seed.", "sql", 55),
    "minimal": learning("GRPO in one file gains 30 points.", gains(30), "minimal_0 minimal_1 minimal_2", 10, "vLLM"),
    "chord": learning("CHORD's demo gains 50 points.", gains(50), "chord_default", 8),
    "parcels": experiment("On a task of two calls, CHORD ends at 85% or more on every seed.", "parcels", 40),
    "toolace": Figure(
        "On BFCL, no variant differs from the warm start or from GRPO by more than its 95% interval.",
        intervals_include_zero,
        "toolace",
        "arms checks",
        minutes=80,
        needs="vLLM, ToolACE and BFCL in --data, and a CPU with bf16 instructions",
    ),
    "distill": experiment("From a teacher and no reward, a student goes from 0% to over 60%.", "distill", 35),
    "distill_demo": learning("Distillation's demo gains 50 points.", gains(50), "distill_default", 3),
    "bots": learning("BOTS's demo gains 10 points.", gains(10), "bots_default", 7),
    "email": learning("The email demo gains 15 points over its warm start.", gains(15), "email_default", 20, "vLLM"),
    "mail_agent": learning(
        "The judge gives a verdict on 80% of the agent's episodes, and some groups' rewards differ.",
        is_judged,
        "mail_agent",
        minutes=10,
        needs="vLLM",
    ),
    "selfplay": learning(
        "The self-play demo gains 10 points over its warm start.",
        gains(10),
        "selfplay_default",
        minutes=27,
        small="--rounds 0 --eval-size 4",
    ),
    "sft": learning(
        "SFT's demo ends with a held-out loss under 0.5.",
        lambda results: all(list(result["eval/loss"].values())[-1] < 0.5 for result in results),
        "sft_default",
        minutes=4,
    ),
    "libraries": learning(
        "GRPO gains 15 points on a task of reasoning-gym, and on one of gymnasium.",
        gains(15),
        "task_reasoning task_frozen_lake",
        minutes=9,
        needs="vLLM, cleanrft[tasks]",
    ),
    "random_walker": Figure(
        "On FrozenLake, walkers that do not read the map reach the goal in under 25% of their walks.",
        column("per cent that reach the goal", lambda shares: max(shares) < 25),
        "random_walker",
        "cases",
        minutes=1,
    ),
    "bots_methods": experiment("BOTS beats random selection in a mostly hopeless pool.", "bots_methods", 10),
    "chord_methods": experiment("CHORD-mu beats both GRPO and SFT.", "chord_methods", 13),
    "chord_phi": experiment("With experts in another style, CHORD-phi beats the same mu without phi.", "chord_phi", 10),
    "email_methods": experiment("REC's clip keeps stale training from collapsing.", "email_methods", 10),
    "selfplay_methods": experiment("Paid for hardness, the generator poses harder tasks.", "selfplay_methods", 10),
    "trl_curves": experiment("Our GRPO learns as TRL's does.", "trl_curves", 10, "trl"),
    "lag": experiment("Asynchronous training ends at most 5 points behind synchronous.", "lag", 18, "vLLM"),
    "speed_short": speed("short", 2.5, 7, "vLLM, trl"),
    "speed_tools": speed("tools", 6, 14, "vLLM, trl, 18 GB of memory"),
    "speed_turns": speed("turns", 3, 4, "vLLM, trl"),
    "speed_sft": speed("sft", 1.4, 4, "trl"),
    "step_changes": Figure(
        "Whole groups, and prefixes shared past a window, each save a tenth of an update's tokens or more.",
        lambda results: all(case["tokens with"] < 0.9 * case["tokens without"] for case in cases(results[0])[1:]),
        "step_changes",
        "cases",
        minutes=5,
        small="--pass-tokens 64 --groups 1 --repeats 1",
    ),
    "memory_estimate": Figure(
        "The estimate of GPU memory is never under a traced peak, and at most a third above it.",
        column("ratio", lambda ratios: min(ratios) >= 1 and max(ratios) <= 4 / 3),
        "memory_estimate",
        "cases",
        minutes=6,
        small="--only 'standard, 8 ranks'",
    ),
    "compile": Figure(
        "`--compile` gives the same gradient, to a thousandth of its norm.",
        column("first gradient's norm", lambda norms: math.isclose(*norms, rel_tol=1e-3)),
        "update_speed",
        "cases",
        minutes=3,
        small="--pass-tokens 64 --passes 1 --steps 2 --backend eager",
        needs="g++",
    ),
    "memory": Figure(
        "A long sequence takes less memory than one copy of its logits, also under the exact KL to a teacher.",
        fits_under_its_logits,
        "memory",
        "cases",
        minutes=5,
        small="--tokens 200",
    ),
    "host_work": Figure(
        "Packing 768 episodes of 24,000 tokens takes under 10 s.",
        column("seconds", lambda seconds: seconds[-1] < 10),
        "host_work",
        "cases",
        minutes=1,
    ),
    "save_pause": Figure(
        "A save pauses training for under a quarter of the time that it took in the foreground.",
        lambda results: all(now["pause, s"] < before["pause, s"] / 4 for before, now in map(cases, results)),
        "save_pause_email_agent save_pause_grpo_multistep",
        "cases",
        minutes=4,
        small="--saves 1 --episode-tokens 16",
    ),
    "bots_selection": Figure(
        "BOTS updates and selects among a million tasks in under a second.",
        column("seconds to update and select", lambda seconds: seconds[0] < 1),
        "bots_selection",
        "cases",
        minutes=1,
        small="--tasks 1000",
    ),
    "bots_levels": Figure(
        "In BOTS's generated pool, the 360M model passes the easiest level more often than the 135M one.",
        column("level 0", lambda rates: rates[1] > rates[0]),
        "bots_levels",
        "cases",
        minutes=5,
        small="--tasks-per-level 1",
    ),
    "grader": Figure(
        "The maths grader gives the expected verdict on 99% of each set of published answers.",
        lambda results: all(case["as expected"] >= 0.99 * case["cases"] for case in cases(results[0])),
        "bots_parts",
        "cases",
        minutes=1,
        needs="GSM8K, MATH-500 and AIME 2024 in --data",
    ),
    "mailbox": Figure(
        "Among 500,000 mails, the median search takes under 20 ms.",
        column("median search, ms", lambda times: times[0] < 20),
        "mailbox_speed",
        "cases",
        minutes=4,
        small="--mails 300",
    ),
    "task_rows": Figure(
        "The check at the start takes under 0.5 ms a row.",
        column("ms a row", lambda times: times[-1] < 0.5),
        "task_rows",
        "cases",
        minutes=1,
        small="--rows 20",
    ),
    "slow_tools": Figure(
        "32 episodes that each wait 2 s for tools take under 3 s.",
        column("rollout seconds", lambda seconds: seconds[-1] < 3),
        "slow_tools",
        "cases",
        minutes=1,
    ),
    "many_agents": Figure(
        "512 episodes that wait, agents too, use under 5% of a core.",
        column("per cent of a core while they wait", lambda shares: max(shares) < 5),
        "many_agents",
        "cases",
        minutes=1,
    ),
    "services": Figure(
        "512 episodes that wait for a service take under 3 times the ideal. A killed server costs no episode.",
        services_keep_up,
        "services",
        "cases",
        minutes=3,
        small="--episodes 8",
        needs="cleanrft[tasks]",
    ),
    "failing_episodes": Figure(
        "Over 200 steps, failing episodes leave no descriptor open.",
        column("descriptors", lambda counts: counts[-1] <= counts[0]),
        "failing_episodes",
        "cases",
        minutes=3,
    ),
    "page": Figure(
        "A page of 10,000 episodes is written in under 10 s, and usable in under 3 s.",
        lambda results: (page := results[0]["10,000 episodes"])["written in, s"] < 10 and page["usable in, s"] < 3,
        "page_speed",
        "cases",
        minutes=1,
        needs="Chromium, playwright",
    ),
    "report": Figure(
        "A report on 100 runs of 1,000 steps takes under 15 s.",
        column("seconds", lambda seconds: seconds[0] < 15),
        "report_speed",
        "cases",
        minutes=1,
        small="--runs 10 --steps 50",
    ),
    "intervals": Figure(
        "Of the simulated cases, under 1% have a 95% interval that covers less than 92%.",
        lambda results: sum(case["under 92%"] - 0.01 * case["cases"] for case in cases(results[0])) < 0,
        "intervals",
        "cases",
        minutes=6,
        small="--trials 20",
    ),
    "free_running": Figure(
        "With slow tools, asynchronous training takes 1.3 times the episodes of synchronous training, or more.",
        column("episodes a minute", lambda rates: rates[-1] >= 1.3 * rates[1]),
        "free_running",
        "cases",
        minutes=14,
        small="--steps 2",
        needs="vLLM",
    ),
}
