"""distill_onpolicy.py: its losses, its checks of the teacher, and whole runs on a tiny model."""

import json
import shutil

import distill_gradients
import gradients
import pytest
import support
import transformers
from distill_gradients import LOSSES, compare
from scripted_engine import write_task
from support import read_jsonl, without_timings

import distill_onpolicy as distill
from utils.config import parse_args
from utils.episodes import make_row
from utils.errors import RunError

NO_REWARD = """
import noisy_task
from noisy_task import generate_rows

class Environment(noisy_task.Environment):
    def reward(self):
        return 0.0
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider and deeper than the student, and of another family."""
    return support.save_tiny_model(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=96, num_hidden_layers=3)


@pytest.fixture
def train(tiny, tmp_path):
    def run(flags, folder="run"):
        flags = f"--task {write_task(tmp_path, NO_REWARD)} --max-model-len 1024 --group-size 1 {flags}"
        distill.main(parse_args(distill.Args, support.small_run(tiny, tmp_path / folder, flags)))
        return without_timings(read_jsonl(tmp_path / folder / "metrics.jsonl"))

    return run


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_and_gradient_equal_the_naive_ones(tiny, teacher, loss):
    compare(tiny, teacher, loss=loss)
    compare(tiny, teacher, loss=loss, microbatch_tokens=60, logit_chunk_tokens=7, reward_coef=0.5)
    compare(tiny, None, loss=loss, microbatch_tokens=60, share_prefixes=False)


def test_two_ranks_give_the_naive_gradient(tiny, teacher, tmp_path):
    launch = support.Launch([distill_gradients.__file__, tiny, teacher], tmp_path / "log", "cpu_2_ranks")
    assert "all gradients agree" in launch.succeeds()


@pytest.mark.parametrize(("loss", "beta"), [("forward-kl", 0), ("reverse-kl", 1)])
def test_the_exact_losses_equal_trls(tiny, teacher, loss, beta):
    from trl.experimental.gkd import GKDTrainer

    def terms(args, logits, teacher_logits, *_):
        options = {"beta": beta, "temperature": args.temperature, "reduction": "none"}
        return GKDTrainer.generalized_jsd_loss(logits[None], teacher_logits[None], **options)[0].sum(-1)

    compare(tiny, teacher, terms, loss=loss, logit_chunk_tokens=7)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_student_that_is_its_own_teacher_has_no_gradient(train, tiny, loss):
    step = train(f"--teacher {tiny} --loss {loss} --total-steps 1 --eval-interval 0")[1]
    assert step["tokens/forward"] > 0 and abs(step["loss/teacher_kl"]) < 1e-6 and step["grad_norm"] < 1e-5


@pytest.mark.slow
def test_a_head_that_is_only_padded_works_on_either_side(tiny, tmp_path):
    padded = support.save_tiny_model(tmp_path, vocab_size=400)
    for loss in LOSSES:
        compare(tiny, padded, loss=loss)
        compare(padded, tiny, loss=loss)


def test_tokens_that_the_teacher_cannot_read_are_counted(tiny, chat, capsys):
    args = distill.Args(model=tiny, teacher=tiny, dtype="float32", attention="sdpa")
    groups = gradients.make_groups([(1,)])
    (episode,) = groups[0]
    episode.tokens[episode.turns[0].start] = 390
    assert distill.build_rows(args, chat, distill.load_teacher(args), groups) == []
    assert f"{len(episode.logprobs)} of {len(episode.logprobs)} tokens have no loss" in capsys.readouterr().out


def test_the_hint_ends_the_users_message(chat):
    prompt, reply = chat.prompt([{"role": "user", "content": "What is 2 + 2?"}]), chat.encode("It is 4.")
    row = make_row(prompt + reply, list(range(len(prompt), len(prompt + reply))))
    hinted = distill.with_hint(chat, row, chat.encode(" Say 4."))
    assert "2 + 2? Say 4.<|im_end|>\n<|im_start|>assistant\nIt is 4." in chat.tokenizer.decode(hinted.tokens)
    assert [hinted.tokens[position] for position in hinted.trained] == reply


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.slow
def test_the_student_nears_the_teacher_with_no_reward_and_groups_of_one(train, tiny, tmp_path, capsys, loss):
    teacher = shutil.copytree(tiny, tmp_path / "teacher")
    model = transformers.AutoModelForCausalLM.from_pretrained(teacher)
    model.model.layers[1].mlp.down_proj.weight.data *= -2
    model.save_pretrained(teacher)
    flags = f"--teacher {teacher} --loss {loss} --total-steps 12 --tasks-per-step 12 --learning-rate 2e-3"
    steps = train(f"{flags} --eval-interval 0")[1:]
    kl = [step["loss/teacher_kl"] for step in steps]
    assert sum(kl[-3:]) < 0.75 * sum(kl[:3]) and all(step["sampler/logprob_gap"] < 1e-4 for step in steps)
    assert "zero variance" not in capsys.readouterr().out and support.undocumented(steps[-1], "distill_onpolicy") == []


@pytest.mark.parametrize("flags", ["", "--lora-rank 4 --minibatches 2"])
@pytest.mark.slow
def test_self_distillation_resumes_bit_for_bit_and_only_the_teacher_reads_the_hint(train, tmp_path, flags):
    flags += " --task parcels --max-model-len 2000 --save-interval 1 --keep-checkpoints 0"
    unbroken = train(flags, "unbroken")
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=shutil.ignore_patterns("step_[23]", "final"))
    assert train(f"{flags} --resume") == unbroken and unbroken[1]["loss/teacher_kl"] > 1e-3
    sample = next(sample for sample in read_jsonl(tmp_path / "run/samples.jsonl") if sample["split"] == "train")
    assert '"redirect"' in sample["hint"] and "solve it" not in json.dumps(sample["messages"])


def test_a_teacher_that_has_changed_is_refused_at_a_resume(train, teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    train(f"--teacher {own} --total-steps 1 --eval-interval 0")
    support.save_tiny_model(own)
    with pytest.raises(RunError, match="the teacher's weights have changed"):
        train(f"--teacher {own} --resume")


def test_a_model_whose_logits_need_its_own_head_takes_only_the_sampled_loss(train, tiny, monkeypatch):
    monkeypatch.setattr(
        distill.forward_check, "prove_forward", lambda policy, exact: setattr(policy, "uses_models_head", True)
    )
    with pytest.raises(RunError, match="use --loss sampled-reverse-kl"):
        train(f"--teacher {tiny}", "refused")
    assert train(f"--teacher {tiny} --loss sampled-reverse-kl --total-steps 1 --eval-interval 0")[1]["tokens/forward"]


def with_tokenizer(teacher, folder, change):
    shutil.copytree(teacher, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    change(tokenizer)
    tokenizer.save_pretrained(folder)
    return folder


def test_what_cannot_work_is_refused_before_weights_load(train, teacher, tmp_path, monkeypatch):
    monkeypatch.delattr(distill, "load_policy")
    other_ids = with_tokenizer(teacher, tmp_path / "ids", lambda tokenizer: tokenizer.add_tokens(["parcel"]))
    for flags, message in (
        (f"--teacher {other_ids}", "has other token ids"),
        (f"--teacher {tmp_path}/gone", "gone"),
        ("", "has no `demonstration.*give a --teacher"),
        (f"--teacher {teacher} --reward-coef 1", "raise --group-size"),
    ):
        with pytest.raises(RunError, match=message):
            train(flags)


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("<|im_start|>{{", "<|im_start|>The {{"), ("<|im_end|>", "<s>")])
def test_a_teacher_with_another_template_is_refused_with_the_flag_that_mends_it(train, teacher, tmp_path, old, new):
    def change(tokenizer):
        tokenizer.chat_template = support.TEMPLATE.replace(old, new)
        tokenizer.eos_token = "<s>" if new == "<s>" else tokenizer.eos_token

    other = with_tokenizer(teacher, tmp_path / "other", change)
    with pytest.raises(RunError, match=f"with --chat-template {other}$"):
        train(f"--teacher {other}")
    assert train(f"--teacher {other} --chat-template {other} --total-steps 1 --eval-interval 0")[1]["grad_norm"] > 0
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    assert exported.chat_template == support.TEMPLATE.replace(old, new)
