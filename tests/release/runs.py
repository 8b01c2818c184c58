"""The recorded runs, as a user of an earlier release would have typed them.

Most leave the learning rate, the betas, the temperature, the group size and self-play's world at their defaults, so a
resume is right only if it takes those from the folder. The others have a high rate, which makes a wrong update show.
"""

from typing import NamedTuple


class Run(NamedTuple):
    script: str
    oracle: str | None  # the function of oracles.py that writes its replies
    flags: str


# Checkpoints are of steps 2, 4 and 5. So a run that resumes from step 2 writes one that another can resume from.
STEPS = "--total-steps 5 --eval-size 4 "
RL = STEPS + "--rollout transformers --tasks-per-step 2 --gap-per-lag 9 "
FAST = "--learning-rate 1e-3 --temperature 0.7 --group-size 4 "
CHORD = RL + "--max-response-tokens 160 "
MAIL = RL + "--max-turns 3 --max-response-tokens 100 --max-model-len 2000 --mail-cache mail "
MAIL += "--warm-start-steps 1 --warm-start-batch-size 1 "
PLAY = (
    "--rollout transformers --rounds 1 --steps-per-phase 2 --generator-steps-per-phase 3 --tasks-per-step 2 "
    "--hardness-samples 2 --generated-tasks 3 --seed-tasks 2 --eval-size 4 --max-response-tokens 6 "
    "--warm-start-steps 1 --warm-start-batch-size 1 "
)

FORMAT_1_RUNS = {
    "grpo": Run("grpo_multistep", "calculator", RL + "--kl-coef 0.1 --updates-per-batch 2 --eval-interval 3"),
    "grpo_dapo": Run(
        "grpo_multistep",
        "calculator",
        RL + "--learning-rate 1e-3 --max-turns 3 --group-size 2 --max-resamples 2 --sync-interval 2 --lora-rank 4 "
        "--step-norm --aggregation seq-mean-token-mean --mask-truncated --entropy-coef 0.01",
    ),
    "chord": Run(
        "mix_chord",
        "tool_calls",
        CHORD + "--phi --mu-peak 1 --mu-hold-steps 1 --mu-decay-steps 3 --mu-valley 0 --kl-coef 0.1",
    ),
    "bots": Run("bots_selector", "boxed_sums", RL + "--sync-interval 2 --adaptive-rho --rho 1 --eval-samples 2"),
    "email": Run("email_agent", "mail", MAIL + "--groups-per-update 2 --updates-per-batch 1"),
    "email_ring": Run(
        "email_agent",
        "mail",
        MAIL + "--learning-rate 1e-3 --group-size 2 --clip-mode ring --weight importance "
        "--regularizer k2 --regularizer-coef 1",
    ),
    "selfplay": Run("selfplay_graph", None, PLAY),
    "selfplay_shared": Run(
        "selfplay_graph",
        None,
        PLAY + "--learning-rate 1e-3 --group-size 3 --topology shared --schedule answerer-generator-answerer",
    ),
    "sft": Run("sft_fsdp", None, STEPS + "--batch-size 3 --eval-interval 2"),
}

RUNS = FORMAT_1_RUNS | {
    "grpo_dataset": Run("grpo_multistep", "calculator", RL + "--dataset words.jsonl --eval-dataset words_test.jsonl"),
    "grpo_task": Run(
        "grpo_multistep",
        "glossary",
        RL + FAST + "--task glossary.py --task-args size=30 --max-response-tokens 80",
    ),
    "bots_dataset": Run(
        "bots_selector",
        "boxed_sums",
        RL + "--dataset sums.jsonl --feature-keys small large --question-column exercise --answer-column result",
    ),
    "chord_dataset": Run("mix_chord", "tool_calls", CHORD + FAST + "--dataset toolace.jsonl --require-think"),
}

# One of each recipe: what else a run stores is as in format 2.
FORMAT_3_RUNS = {name: RUNS[name] for name in ("grpo_task", "chord", "bots", "email", "selfplay_shared", "sft")}
# Today these would be split otherwise: a mixture whose parts hold out more than is evaluated, and Spider's paraphrases.
FORMAT_3_RUNS["grpo_mixture"] = Run(
    "grpo_multistep", "glossary", RL + FAST + "--config mixture.yaml --max-response-tokens 80 --max-turns 3"
)
RUNS_BY_NAME = RUNS | FORMAT_3_RUNS
