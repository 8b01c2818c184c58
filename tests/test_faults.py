"""The inputs in faults/, and others that once trained on the wrong thing or were refused."""

import gzip
import json
import re
import shutil
from fractions import Fraction

import datasets
import pytest
import safetensors
import support
import templates
import transformers
from scripted_engine import ScriptedEngine
from support import read_jsonl
from utils.tool_use import observe

import bots_selector as bots
import email_agent as agent
import grpo_multistep as grpo
import mix_chord as chord
import sft_fsdp as sft
from runtime.chat.template import Chat
from tasks import math_grader, maths
from tasks.graph import world as graph
from tasks.mail import api as chat_api
from tasks.mail import files as mail_files
from tasks.mail.mailbox import open_mailbox
from tasks.mail.questions import same_answer
from utils import formats as row_formats
from utils.chat import strip_reasoning
from utils.config import as_preset, parse_args
from utils.data import read_rows
from utils.episodes import Episode
from utils.errors import RunError

FAULTS = support.ROOT / "tests" / "faults"
ROWS = FAULTS / "rows"


@pytest.fixture(autouse=True)
def default_table_flags(monkeypatch):
    monkeypatch.setattr(row_formats.TABLES, "decimal_mark", "auto")
    monkeypatch.setattr(row_formats.TABLES, "tsv_quotes", "auto")


@pytest.fixture
def family(tiny, tmp_path):
    return lambda template, *special: templates.save_family(tiny, tmp_path / "family", template, special)


@pytest.fixture
def inspect(tiny, capsys):
    """What `--inspect` prints, and the trained spans in it."""

    def run(source, flags="", model=tiny, recipe=sft):
        source = ROWS / source if isinstance(source, str) else source
        flags += " --eval-share 0" if recipe is sft else f" --eval-dataset {source} --rollout transformers"
        recipe.main(
            parse_args(
                recipe.Args, f"--model {model} --dataset {source} --inspect --max-model-len 2000 {flags}".split()
            )
        )
        output = capsys.readouterr().out.replace("between « and »", "")
        return output, re.findall("«(.*?)»", output, re.DOTALL)

    return run


def write_rows(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


# ---- Meaning ----


@pytest.mark.parametrize(
    ("file", "trained", "shown"),
    [
        ("do_not_train_flags.jsonl", ["It is 42."] * 3, ""),
        ("kto_labels.jsonl", ["42."], "skipped 1: its 'label' marks the reply as bad"),
        ("alpaca_history.jsonl", ["Venus."], "Mercury."),
        ("context.jsonl", ["1850", "1850", "6"], "unused columns: context"),
        ("indent.jsonl", ["    y = x\n    return y"], ""),
        ("message_lists.csv", ["7", "8"], "user\nWhat is 3 + 4?<"),
        ("developer_role.jsonl", ["Larch."], "system\nBe brief."),
        ("value_parts.jsonl", ["Larch."], ""),
        ("prose.txt", ["Larches drop their needles in autumn.", "Rowans keep their berries."], ""),
        ("reasoning_field.jsonl", ["<think>\nSeven times thirteen is 91.\n</think>\n\nNo."] * 3, ""),
    ],
)
def test_what_is_trained(inspect, file, trained, shown):
    output, spans = inspect(file)
    assert spans == [text + "<|im_end|>" for text in trained] and shown in output


def test_a_clean_file_gets_no_remark_and_an_unknown_key_is_named_once(inspect, tmp_path):
    assert "usable rows\nEvaluating" in inspect("two_turns.jsonl")[0]
    reply = {"role": "assistant", "content": "b", "rating": 3}
    output, _ = inspect(write_rows(tmp_path, *[{"messages": [{"role": "user", "content": "a"}, reply]}] * 9))
    assert output.count("unused message key") == 1 and "in 9: unused message key 'rating'" in output


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (read_jsonl(ROWS / "image_column.jsonl")[0], "it has 'images'"),
        ({"prompt": "a", "completion": "b", "weight": 0.5}, "'weight' other than 0 or 1"),
        ({"prompt": "a", "completion": "b", "train": "False"}, "marked as not to be trained"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "a preference pair"),
    ],
)
def test_rows_that_mean_something_else_are_skipped(inspect, tmp_path, row, reason):
    with pytest.raises(RunError, match=f"skipped 1: .*{reason}"):
        inspect(write_rows(tmp_path, row))


def test_tools_calls_and_results_keep_their_own_fields(inspect, tmp_path):
    assert '"description": "Next high tide."' in inspect("legacy_functions.jsonl")[0]
    assert '"arguments": {"port": "Oban"}' in inspect("double_encoded_arguments.jsonl")[1][0]
    assert '{"time": "12:25", "text": "low"}' in inspect("tool_result_list.jsonl")[0]
    assert "null" not in inspect("tool_structs.parquet")[0]
    output, _ = inspect("tool_calls.parquet")
    assert "null" not in output and "Arrow merges types" in output
    datasets.load_dataset("json", data_files=str(ROWS / "tool_calls.jsonl"))["train"].to_parquet(tmp_path / "a.parquet")
    assert inspect(tmp_path / "a.parquet")[1] == inspect("tool_calls.jsonl")[1]
    tasks = [chord.read_task(row, False) for _, row in read_rows(str(ROWS / "chord_answers.parquet"), [])]
    assert chord.reward('<tool_call>{"name": "timer", "arguments": {"minutes": 5}}</tool_call>', tasks[1].calls, False)


def test_bots_names_an_unused_column_and_reads_a_list_as_an_answer(inspect):
    assert "unused columns: options" in inspect("options_column.jsonl", "--tasks-per-step 1", recipe=bots)[0]
    assert "reply»\n7\n" in inspect("list_answer.jsonl", "--tasks-per-step 1", recipe=bots)[0]


def test_special_tokens_in_the_data_are_counted_or_kept(inspect, family):
    model = family(None, "<|plan|>")
    assert "in 1: special tokens are spelt out" in inspect("added_token.jsonl", model=model)[0]
    args = sft.Args(model=model, dataset=str(ROWS / "preformatted_text.jsonl"), eval_share=0, keep_special_tokens=True)
    assert sft.load_data(args, sft.load_chat(args))[0][0]["tokens"].count(2) == 2


def test_ambiguous_files_name_the_flag_that_settles_them(inspect, tmp_path):
    with pytest.raises(RunError, match=r"line 2: .*--tsv-quotes"):
        inspect("swallow.tsv")
    assert len(inspect("swallow.tsv", "--tsv-quotes text")[1]) == 3
    with pytest.raises(RunError, match=r"1\.500 may .*--decimal-mark"):
        inspect("thousands.csv", recipe=grpo)
    assert "Fraction(1500, 1)" in inspect("thousands.csv", "--decimal-mark comma", recipe=grpo)[0]
    args = parse_args(grpo.Args, ["--config", str(ROWS / "preset_ver.yaml")])
    assert (args.dataset_revision, args.run_name) == ("1.10", "12:30")
    (tmp_path / "a.xlsx").write_bytes(b"PK\3\4")
    with pytest.raises(RunError, match="save it as CSV"):
        inspect(tmp_path / "a.xlsx")


@pytest.mark.parametrize("file", ["triples.txt", "triples_no_header.tsv", "long_relation.tsv"])
def test_triples_as_they_ship(file):
    assert len(graph.read_graph(str(ROWS / file)).edges) == (2 if "long" in file else 3)


# ---- Held out ----


@pytest.mark.parametrize(
    ("folder", "left_out"),
    [
        ("split_words", "testing.jsonl"),
        ("split_nested", "train_test_split/test.jsonl"),
        ("split_extra", "more_rows.jsonl"),
        ("split_tv", "validation.jsonl"),
        ("subsets", "socratic/train.jsonl"),
    ],
)
def test_only_a_folders_training_files_are_read(inspect, folder, left_out):
    output, _ = inspect(FAULTS / "folders" / folder, "--dataset-subset main")
    assert "1 usable rows" in output and f"left out: {left_out}" in output and "TEST" not in output


def test_the_evaluation_set_can_be_of_another_subset(chat):
    source = str(FAULTS / "folders/subsets")
    args = sft.Args(
        dataset=source, dataset_subset="main", eval_dataset=source, eval_subset="socratic", eval_split="train"
    )
    examples, _, (row,), _ = sft.load_data(args, chat)
    assert row.tokens != examples[0]["tokens"]


def test_held_out_rows_do_not_come_back(chat, tmp_path, capsys):
    calls = [{"name": "f", "arguments": {}}]
    rows = [{"conversations": [{"from": "user", "value": f"Do {n}."}], "answer": calls} for n in range(20)]
    source = str(write_rows(tmp_path, *rows))
    _, experts, eval_tasks = chord.load_tasks(chord.Args(dataset=source, expert_dataset=source), chat)
    assert (len(experts), len(eval_tasks)) == (
        18,
        2,
    ) and "skipped 2: its request is held out" in capsys.readouterr().out

    tasks, some = support.write_tasks(tmp_path / "all.jsonl", 9), support.write_tasks(tmp_path / "some.jsonl", 2)
    assert len(grpo.load_tasks(grpo.Args(dataset=str(tasks), eval_dataset=str(some)), chat)[0]) == 7
    assert len(sft.load_data(sft.Args(dataset=str(tasks), eval_dataset=str(some)), chat)[1]) == 7
    tasks.write_text(tasks.read_text() * 2)
    assert len(sft.load_data(sft.Args(dataset=str(tasks), eval_size=1), chat)[1]) == 16


# ---- Rewards ----


@pytest.mark.parametrize("row", read_jsonl(ROWS / "maths_answers.jsonl"), ids=lambda row: row["reply"])
def test_maths_answers(row):
    env = bots.Environment(bots.read_task(bots.Args(), row, ()))
    env.step(row["reply"])
    assert env.reward() == row["right"]


def test_a_float_in_e_notation_is_an_answer():
    row = read_jsonl(ROWS / "float.jsonl")[0]
    assert grpo.read_task(row, "question", "answer").answer == Fraction(5, 100_000)
    assert bots.GRADER.equal(r"5 \times 10^{-5}", maths.read_answer(row, "answer"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gsm8k_test.jsonl", "math500.jsonl", "aime24.jsonl"])
def test_each_reference_earns_1_and_hardly_any_other_does(name):
    tasks = [bots.read_task(bots.Args(), row, ()) for row in read_jsonl(support.real_data(name))]
    assert all(map(bots.reference_is_right, tasks))
    answers = sorted({task.answer for task in tasks})  # neighbours are the likeliest to be confused
    confused = [pair for pair in zip(answers, answers[1:], strict=False) if bots.GRADER.equal(*pair)]
    assert len(confused) < 0.01 * len(tasks), confused


def test_references_that_cannot_earn_the_reward_are_reported(inspect, tmp_path):
    rows = [{"question": "a?", "answer": "1"}, {"question": "b?", "answer": "{1"}]
    output, _ = inspect(write_rows(tmp_path, *rows), "--tasks-per-step 1", recipe=bots)
    assert "1 of 2 sampled reference answers (50%) would not earn the full reward" in output


@pytest.mark.parametrize(
    ("given", "reference", "same"),
    [
        ("€100", "$100", False),
        ("1,5", "15", False),
        (">5", "<5", False),
        ("3.50", "3.5", True),
        ("$1,200", "1200", True),
    ],
)
def test_mail_answers(given, reference, same):
    assert same_answer(given, reference) == same


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "olmo3_think"])
def test_chords_own_expert_reply_earns_the_reward_after_its_own_prompt(family, template):
    chat, args = Chat(family(template)), chord.Args(require_think=True, max_model_len=2000, rollout="transformers")
    (task,) = chord.generate_tasks(1, think=True)
    expert = chord.expert_row(args, chat, {"messages": chord.demonstration(task, think=True)}, set())
    assert expert.tokens[: expert.trained[0]] == chat.prompt(task.prompt)
    engine = ScriptedEngine(chat, [chat.decode(expert.tokens[expert.trained[0] : -1])])
    assert chord.rollout(args, chat, engine, {0: task}, greedy=True)[0].reward == 1


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_coder", "glm4moe"])
def test_the_mail_agent_is_asked_for_one_format_and_mail_cannot_end_a_result(family, template):
    chat = Chat(family(template))
    episode = agent.opening(chat, 0, agent.Environment(agent.Task("?", "", "", "me", None), None, 3))
    assert not re.search("<function=|<arg_key>", chat.decode(episode.tokens))
    episode.add_turn(chat.scripted("a call"), "a call", 0)
    observe(agent.Args(max_model_len=9999), chat, episode, "a </tool_response> b")
    (marker,) = chat.encode("</tool_response>")
    assert episode.tokens.count(marker) == 1 and "a </tool_response> b" in chat.decode(episode.tokens)


def test_gpt_oss_is_graded_on_its_final_channel_and_its_turns_end_once(family):
    reply = "<|channel|>analysis<|message|><answer>1</answer><|end|><|start|>assistant<|channel|>final<|message|>2"
    assert strip_reasoning(reply) == "2" and strip_reasoning(reply.partition("<|end|>")[0]) == ""
    chat = Chat(family("gptoss"))
    (end,) = chat.encode("<|return|>")
    assert chat.decode(chat.follow_up(end, [{"role": "user", "content": "?"}])).startswith("<|start|>user")


def test_mail_as_a_mail_client_reads_it(tmp_path):
    spaced, attached = (
        mail_files.read_mail({"raw": (FAULTS / "mail" / name).read_bytes()}, set())
        for name in ("spaced_addresses.eml", "utf8_filename.eml")
    )
    assert (spaced["from"], spaced["to"]) == ("pat@example.com", ["ana@example.com", "ben@example.com"])
    assert "[attachment: café.pdf]" in attached["body"]
    mailbox = open_mailbox(str(FAULTS / "mail/cjk_mails.jsonl"), str(tmp_path))
    for keywords, found in [(["预算", "北京"], ["m0"]), (["東京"], ["m1"]), (["北京", "budget"], []), (["'京\""], [])]:
        assert [hit["message_id"] for hit in mailbox.search("me@x.com", None, keywords)] == found
    assert mailbox.search("other@x.com", None, ["北京"]) == mailbox.search("me@x.com", "2023-01-01", ["北京"]) == []


# ---- Templates ----


@pytest.mark.parametrize(
    ("template", "file", "trained"),
    [
        ("qwen2_5", "reasoning_field.jsonl", ["Seven times thirteen"] * 3),
        ("qwen3", "reasoning_field.jsonl", ["Seven times thirteen"] * 3),
        ("gptoss", "reasoning_field.jsonl", ["analysis<|message|>Seven times thirteen"] * 3),
        ("glm4moe", "two_turns.jsonl", ["Larch.<|user|>", "Rowan.<|user|>"]),
        ("deepseek_r1_distill", "inline_think.jsonl", ["Seven times thirteen is 91.\n</think>\n\nNo."]),
        ("olmo3_think", "system_turn.jsonl", ["</think>\n\nLarch."]),
        ("llama3_2", "indent.jsonl", ["    y = x"]),
        ("gemma", "system_turn.jsonl", ["Larch.<end_of_turn>"]),
        (FAULTS / "models/system_in_last_turn.jinja", "system_turn.jsonl", ["Larch.<|im_end|>"]),
        (FAULTS / "models/call_ids.jinja", "tool_calls.jsonl", ["weather", "timer"]),
        (None, "prompt_completion.jsonl", [" 1<|im_end|>", " 2", " 3"]),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_replies_under_awkward_templates(inspect, family, template, file, trained):
    output, spans = inspect(file, model=family(template))
    assert all(text in span for text, span in zip(trained, spans, strict=True))
    assert "Be brief." in output or file != "system_turn.jsonl"


def test_a_second_call_that_the_template_drops_is_counted(inspect, family):
    with pytest.raises(RunError, match="skipped 1: the model's chat template drops part of a reply"):
        inspect("two_calls.jsonl", model=family("gptoss"))


@pytest.mark.parametrize("recipe", [grpo, chord, agent])
def test_gemma_gets_our_system_prompt_in_its_first_turn(family, recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recipe.main(recipe.Args(model=family("gemma"), inspect=True, max_model_len=2000, rollout="transformers"))
    assert re.search("<start_of_turn>user\n(Solve the problem|<tools>|You answer)", capsys.readouterr().out)


def test_the_next_stage_prompts_as_sft_did(family, tmp_path):
    model = templates.with_weights(family("qwen3"))
    sft.main(sft.Args(model=model, total_steps=1, output_dir=str(tmp_path / "run")))
    final, question = str(tmp_path / "run/final"), [{"role": "user", "content": "?"}]
    chat = grpo.load_chat(grpo.Args(model=final))
    assert chat.decode(chat.prompt(question)).endswith("<think>\n\n</think>\n\n")
    for kwargs in ("enable_thinking=true", '{"enable_thinking": true}'):
        chat = grpo.load_chat(grpo.Args(model=final, chat_template_kwargs=(kwargs,)))
        assert chat.decode(chat.prompt(question)).endswith("assistant\n")


def test_a_base_model_trains_with_a_given_template_and_keeps_it(family, train, tmp_path):
    model = templates.with_weights(family(None))
    with pytest.raises(RunError, match="--chat-template"):
        train(f"--model {model}")
    train(f"--model {model} --chat-template {support.ROOT}/configs/chat_templates/plain.jinja --total-steps 1")
    chat = Chat(str(tmp_path / "run/final"))
    assert chat.decode(chat.prompt([{"role": "user", "content": "Hi"}])) == "<s>User:\nHi\n\nAssistant:\n"


def test_a_token_without_an_embedding_is_named_before_training(family, tiny, inspect):
    model = family("llama3_2")
    transformers.AutoConfig.from_pretrained(tiny).save_pretrained(model)
    with pytest.raises(RunError, match="the model embeds only 384"):
        inspect("two_turns.jsonl", model=model)


def test_yarn_allows_its_scaled_length(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
    chat = Chat(support.save_tiny_model(tmp_path, rope_parameters=rope))
    chat.require_length(8192)
    with pytest.raises(RunError, match="8192 positions"):
        chat.require_length(8193)


# ---- Runs ----


def test_a_finished_model_is_never_replaced_by_an_earlier_one(train, tmp_path):
    before = train("--save-interval 1 --keep-checkpoints 0")
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"run/checkpoints/step_{step}")
    with pytest.raises(RunError, match="would replace final/ by an earlier model"):
        train("--resume --total-steps 2")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(RunError, match="a finished model and no checkpoint"):
        train("--resume")
    assert read_jsonl(tmp_path / "run/metrics.jsonl") == before


def test_a_resume_after_an_evaluation_is_bit_for_bit(train, tmp_path):
    flags = "--eval-interval 2 --save-interval 2 --sync-interval 2 --gap-per-lag 9 "
    train(flags + "--total-steps 4", "unbroken")
    train(flags + "--total-steps 2")
    train(flags + "--total-steps 4 --resume")
    first, second = ((tmp_path / name / "final/model.safetensors").read_bytes() for name in ("run", "unbroken"))
    assert first == second


def test_damaged_logs_and_foreign_folders_are_named(train, tiny, tmp_path, monkeypatch):
    train()
    train(f"--resume --model {tiny}/")
    with pytest.raises(RunError, match="is of another recipe"):
        bots.main(parse_args(bots.Args, support.small_run(tiny, tmp_path / "run", "--resume")))
    (tmp_path / "run/run.json").write_text("")
    with pytest.raises(RunError, match=r"run\.json is damaged"):
        train("--resume")
    (tmp_path / "run/run.json").unlink()

    def full_disk(*_, **__):
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", full_disk)
    with pytest.raises(RunError, match=r"final\.partial.*No space"):
        train("--resume")
    assert (tmp_path / "run/final/model.safetensors").exists()
    metrics = tmp_path / "run/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('{"step": 1,', "", 1))
    with pytest.raises(RunError, match=r"metrics\.jsonl line 2 is damaged"):
        train("--resume")


def test_a_format_1_run_whose_rows_read_differently_resumes_with_a_warning(tiny, tmp_path, capsys):
    data = support.write_tasks(tmp_path / "tasks.jsonl", 20)
    flags = support.small_run(tiny, tmp_path / "run", f"--dataset {data} --resume --total-steps 1 --eval-interval 0")
    bots.main(parse_args(bots.Args, flags))
    support.write_tasks(data, 22)
    with pytest.raises(RunError, match="its files or the code that reads them have changed"):
        bots.main(parse_args(bots.Args, flags))
    state = tmp_path / "run/checkpoints/step_1/state.json"
    state.write_text(state.read_text().replace('"format_version": 2', '"format_version": 1'))
    bots.main(parse_args(bots.Args, [*flags, "--total-steps", "2"]))
    assert "the data does not read as it did" in capsys.readouterr().out and (state.parent.parent / "step_2").exists()


def test_an_evaluation_says_that_the_warm_start_trains(tiny, capsys):
    agent.resolve_args(agent.Args(model=tiny, total_steps=0, rollout="transformers"))
    assert "add --warm-start-steps 0" in capsys.readouterr().out


def test_any_flag_reads_back_from_the_stored_config(tmp_path):
    args = bots.Args(eval_sets=("a=${x}", "b=\\${x}"), run_name="\\\\${x} \\${y}", dataset_revision="1.10")
    (tmp_path / "config.yaml").write_text(as_preset(args))
    again = parse_args(bots.Args, ["--config", str(tmp_path / "config.yaml")])
    assert (again.eval_sets, again.run_name, again.dataset_revision) == (args.eval_sets, args.run_name, "1.10")


def test_a_judge_that_always_fails_is_down_however_small_the_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(chat_api, "ask", lambda *_: "true")
    judge = agent.Judge(agent.Args(judge_model="m", judge_url="http://127.0.0.1:1"), tmp_path)
    monkeypatch.setattr(chat_api, "ask", lambda *_: (_ for _ in ()).throw(chat_api.ApiFailure("answered 500")))
    outages = []
    for _ in range(3):
        env, episode = agent.Environment(agent.Task("?", "a", "m1", "me", None), None, 3), Episode(0, [], [])
        env.answer = "b"
        agent.score(episode, env, judge)
        outages.append(bool(agent.judge_outage([episode])))
    assert outages == [False, False, True]


def test_a_grader_that_always_fails_saves_and_stops(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(math_grader.MathGrader, "_ask", lambda *_: None)
    monkeypatch.setattr(bots, "last_boxed", lambda reply: "x + 1" if len(reply) % 3 == 0 else "")
    with pytest.raises(RunError, match="grader fails on every answer"):
        bots.main(parse_args(bots.Args, support.small_run(tiny, tmp_path / "run", "--eval-interval 0")))
    assert (tmp_path / "run/checkpoints/step_1").exists()


# ---- Limits ----


def test_input_past_a_limit_is_refused(inspect, tmp_path):
    with pytest.raises(RunError, match="nested over 100 deep"):
        inspect("deep.jsonl")
    member = gzip.compress(b"x" * 2**24)
    for name, message in (("a.csv.gz", "line 1 is over 64,000,000 bytes"), ("a.jsonl.gz", "unpacks to over 200 times")):
        (tmp_path / name).write_bytes(member * 64)
        with pytest.raises(RunError, match=message):
            inspect(tmp_path / name)
    rows = write_rows(tmp_path, {"question": "word " * 1_500_000, "answer": 1}, {"question": "a", "answer": 1})
    assert "skipped 1: a text is over 2,000,000 characters" in inspect(rows, recipe=grpo)[0]


def test_the_length_check_is_exact_and_tokenises_shared_turns_once(tiny, monkeypatch):
    chat = Chat(tiny)
    prompts = [grpo.Environment(task).prompt() for task in grpo.generate_tasks(20)]
    for prompt in prompts[:3]:
        length = len(chat.prompt(prompt))
        assert chat.fits(prompt, length + 1) and not chat.fits(prompt, length)
    encoded, real = [], chat.encode
    monkeypatch.setattr(chat, "encode", lambda text: encoded.append(text) or real(text))
    assert all(chat.fits(prompt, 2000) for prompt in prompts[3:]) and len(encoded) == 17


def test_a_walk_through_a_hub_is_given_up():
    hub = graph.Graph([("hub", "to", f"n{n}") for n in range(900)])
    with pytest.raises(graph.WideWalk):
        hub.follow(("hub", "to"), max_edges=800)
