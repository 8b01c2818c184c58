"""Does REC's clip keep stale samples from doing harm, and is replay worth more than its extra updates?

    python benchmarks/email_methods.py --save

Bed      The model is pretrained on the recipe's careless scripted searcher, in other mailboxes. It trains on the
         questions of 15 inboxes, for 40 steps of 6 x 4 episodes, and 405 questions of 45 others are held out.
Arms     Stale, with a sync every 20 steps and no replay: no clip; one-side; one-side with importance weights. They take
         the largest rate at which the on-policy run of the tuning seed ends within 5 points of its best.
         Synced at every step, at the lowest rate: one update a step; three on the fresh batch; three with replay.
Gate     The one-side clip silences 5% of a step's tokens before a sync. Replay's groups are half a step old on average.
Primary  The mean held-out score at the syncs: one-side over no clip on each of five seeds.
"""

import random
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import email_agent as agent
from benchmarks.lib import testbed
from benchmarks.lib.experiment import Experiment, Options, last_of, values
from cleanrft.runs import Curve
from runtime.chat.conversations import tools_as_text
from tasks.mail import tools
from tasks.mail.mailbox import open_mailbox
from tasks.mail.message import Mail
from tasks.mail.questions import generate_mailbox
from utils.chat import Message
from utils.data import usable_rows
from utils.lifetime import run_program

NAME = "email_methods"
FOLDER = testbed.RUNS / NAME
TURNS, INBOXES, TRAINING_QUESTIONS = 4, 60, 135
IDS = [f"m{number}" for number in range(100, 900)]
MAILBOX_SEEDS = {"held_out": 0, "validation": 100}
PRETRAINING_SEEDS, PRETRAINING_STEPS, RATES = range(1, 31), 700, (1e-4, 3e-4, 1e-3)
ON_POLICY = "--no-replay --updates-per-batch 1"
STALE = f"{ON_POLICY} --sync-interval 20 --max-staleness 19 --gap-per-lag 100"  # a collapse must not end the run


def small_mailbox(seed: int) -> tuple[list[Mail], list[dict[str, Any]]]:
    """Generated inboxes that deal out the same few ids anew, so that an id can be one token and says nothing."""
    mails, questions = generate_mailbox(INBOXES, seed)
    ids = dict(zip((mail["message_id"] for mail in mails), random.Random(seed).sample(IDS, len(mails)), strict=True))
    mails = [mail | {"message_id": ids[mail["message_id"]]} for mail in mails]
    return mails, [row | {"message_ids": [ids[row["message_ids"][0]]]} for row in questions]


def scripted_conversations(seed: int) -> Iterator[list[Message]]:
    mails, questions = small_mailbox(seed)
    mailbox, rng = open_mailbox("pretraining mail", str(FOLDER / "mail"), mails), random.Random(seed)
    rows = ((f"question {number}", row) for number, row in enumerate(questions, 1))
    # Two mails of one inbox can be alike by chance. The mailbox keeps the first, so the other's question is skipped.
    for env in usable_rows(rows, lambda row: agent.Environment(row, mailbox, TURNS), "pretraining questions"):
        messages = env.prompt()
        for reply in tools.scripted_replies(env, rng):
            messages.append({"role": "assistant", "content": reply})
            messages += env.step(reply) or []
        yield tools_as_text(messages, tools.SCHEMAS)


def pretrain() -> None:
    # So small a model is slow to learn to copy digit by digit, so each id and each possible answer is one token.
    answers = sorted({row["answer"] for seed in PRETRAINING_SEEDS for row in small_mailbox(seed)[1]})
    conversations = [messages for seed in PRETRAINING_SEEDS for messages in scripted_conversations(seed)]
    flags = testbed.pretraining(NAME, conversations, vocabulary=900, phrases=[*answers, *IDS])
    flags = f"{testbed.primed(NAME, flags)} --batch-size 16 --total-steps {PRETRAINING_STEPS}"
    testbed.run_all("sft_fsdp", {f"{NAME}/start": flags})


def common_flags(purpose: str) -> str:
    mails, questions = small_mailbox(MAILBOX_SEEDS[purpose])
    training, scored = questions[:TRAINING_QUESTIONS], questions[TRAINING_QUESTIONS:]
    tables = {"mailbox": mails, "dataset": training, "eval-dataset": scored}
    files = [
        f"--{flag} {testbed.write_rows(FOLDER / purpose / f'{flag}.jsonl', rows)}" for flag, rows in tables.items()
    ]
    flags = f"{' '.join(files)} --mail-cache {shlex.quote(str(FOLDER))} --model {testbed.final(f'{NAME}/start')}"
    flags += f" {testbed.SAMPLER} --warm-start-steps 0 --group-size 4 --temperature 1"
    flags += f" --max-turns {TURNS} --max-response-tokens 64 --max-model-len 1280"
    return flags + " --tasks-per-step 6 --groups-per-update 6 --total-steps 40 --eval-size 0 --eval-interval 20"


def is_stable(curve: Curve) -> bool:
    scores = values(curve, "eval/accuracy")
    return scores[-1] > scores[0] and scores[-1] >= max(scores) - 0.05


def largest_stable_rate(experiment: Experiment) -> float:
    flags = f"{common_flags('validation')} {ON_POLICY} --eval-interval 10"
    trials = experiment.tune({"on-policy": flags}, RATES)["on-policy"]
    final_scores = {f"at {rate}": round(values(curve, "eval/accuracy")[-1], 2) for rate, curve in trials.items()}
    experiment.note("final score of the tuning seed on-policy, by learning rate", final_scores)
    return max(rate for rate, curve in trials.items() if is_stable(curve))


def main(options: Options) -> None:
    experiment = Experiment(NAME, "email_agent", options)
    pretrain()
    rate = largest_stable_rate(experiment)
    experiment.note("learning rate of the stale variants", rate)

    common = common_flags(experiment.scored_on)
    stale = f"{common} --learning-rate {rate} {STALE}"
    synced = f"{common} --learning-rate {RATES[0]}"
    arms = experiment.run(
        {
            "stale without clip": f"{stale} --clip-mode none",
            "stale with clip": f"{stale} --clip-mode one-side",
            "stale with clip and weights": f"{stale} --clip-mode one-side --weight importance",
            "1 fresh update": f"{synced} {ON_POLICY}",
            "3 fresh updates": f"{synced} --updates-per-batch 3 --max-staleness 0",
            # With the default limit and noise, each group would be spent in its own step.
            "3 replayed updates": f"{synced} --updates-per-batch 3 --replay-use-limit 0 --replay-noise 10",
        }
    )

    experiment.note("score at the start", arms["1 fresh update"][0][0]["eval/accuracy"])
    experiment.measure("mean score", arms, lambda curve: fmean(values(curve, "eval/accuracy")[1:]))
    experiment.measure("final score", arms, last_of("eval/accuracy"))
    clipped = experiment.measure("most clipped", arms, lambda curve: max(values(curve, "loss/clip_fraction")))
    share = clipped["stale with clip"]
    experiment.gate("the clip silences at least 0.05 of the tokens before a sync", share, share >= 0.05)
    age = fmean(age for curve in arms["3 replayed updates"] for age in values(curve, "replay/age"))
    experiment.gate("replay's groups are at least 0.5 steps old on average", age, age >= 0.5)
    experiment.compare("mean score", "stale with clip", "stale without clip")
    experiment.compare("mean score", "stale with clip and weights", "stale with clip", kind="control")
    experiment.compare("mean score", "3 replayed updates", "3 fresh updates", kind="control")
    experiment.finish(arms, ["eval/accuracy", "reward/accuracy", "loss/clip_fraction"])


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Options, description=__doc__)))
