"""Right answers earn the reward, wrong ones do not, and a grader that is broken stops the run."""

from fractions import Fraction

import pytest
import support
from fault_inputs import ROWS, write_rows
from scripted_engine import ScriptedEngine, write_task
from support import read_jsonl

import bots_selector as bots
import mix_chord as chord
from runtime.chat.template import Chat
from runtime.engine import scheduler
from tasks import boxed_maths, calculator, math_grader, maths
from utils.config import parse_args
from utils.errors import RunError

pytest_plugins = ["fault_inputs"]


@pytest.mark.parametrize("row", read_jsonl(ROWS / "maths_answers.jsonl"), ids=lambda row: row["reply"])
def test_maths_answers(row):
    env = maths.Environment(row)
    env.step(row["reply"])
    assert env.reward() == row["right"]


def rewards(question, answer, reply):
    """Those of both maths tasks."""
    envs = [task.Environment({"question": question, "answer": answer}) for task in (maths, boxed_maths)]
    for env in envs:
        env.step(reply)
    return [env.reward() for env in envs]


@pytest.fixture(autouse=True)
def one_grader_process(monkeypatch):
    monkeypatch.setattr(boxed_maths, "GRADER", maths.GRADER)


@pytest.mark.parametrize("mark", ["Answer:", "####"])
@pytest.mark.parametrize(
    "form",
    [
        "MARK 42",
        "### Final MARK\n$$\n\\boxed{42}\n$$",
        "MARK\n\\[\n\\boxed{42}\n\\]",
        "MARK \\[\n42\n\\]",
        "MARK\n$$\nx = 6 \\cdot 7\n= 42\n$$",
        "MARK\n\\begin{equation*}\n42\n\\end{equation*}",
        "**MARK**\n42",
        "MARK\r\n\r\n---\r\n> **42**",
        "MARK\n```text\n42\n```",
        "MARK \\(42\\).",
        "MARK the product is:\n42",
        "MARK Final result\nThe product is\n$$\\boxed{42}$$",
        "MARK\n1. Take 6 sevens.\n2. That is \\boxed{42}.",
        "MARK\n$$a = 6$$\n$$\\boxed{42}$$",
        "MARK\n$$\\boxed{6}$$\nand seven of those are\n$$\\boxed{42}$$",
        "I thought of \\boxed{6}.\nMARK 42",
        "MARK 42\nIts factor is \\boxed{6}.",
        "MARK \\boxed{42}\nIts factor is \\boxed{6}.",
        "MARK\n42\nIts factor is \\boxed{6}.",
    ],
)
def test_the_answer_after_a_mark_is_found_in_any_layout(mark, form):
    question, reply = f'End with "{mark}".', form.replace("MARK", mark)
    assert rewards(question, "42", reply) == [1, 1]
    assert rewards(question, "6", reply) == [0, 0]


def test_a_mark_may_be_bold_and_have_several_boxes_below_it():
    question = 'End with "Answer:".'
    assert rewards(question, "-3", "**Answer**: -3") == [1, 1]
    assert rewards(question, "0.5", "Answer: $.5$.") == [1, 1]
    assert rewards(question, "2, 5", "Answer:\n$$\\boxed{2}$$\nand\n$$\\boxed{5}$$") == [1, 1]
    assert rewards(question, "2, 5", "Answer: \\boxed{2},\n\\boxed{5}") == [1, 1]
    assert rewards(question, "2", "Answer:\n$$\\boxed{2}$$\nor\n$$\\boxed{5}$$") == [0, 0]


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("2, 5", r"The roots are $\boxed{5}$ and $\boxed{2}$.", 1),
        ("-1, 0, 4", r"They are \(\boxed{-1}\), \(\boxed{0}\), and \(\boxed{4}\).", 1),
        ("2, 5", r"\[ x_{1} = \boxed{2} \quad \text{or} \quad x_{2} = \boxed{5} \]", 1),
        ("2, 5", r"\boxed{x = 2} or \boxed{x = 5}", 1),
        ("2, 5", "1. First root: $\\boxed{2}$\n2. Second root: $\\boxed{5}$", 1),
        ("2, 5", r"As the discriminant is \boxed{9}, the smaller is \boxed{2} and the larger is \boxed{5}.", 1),
        (r"1 \pm \sqrt{2}", r"$$\boxed{1 + \sqrt{2}}$$ $$\boxed{1 - \sqrt{2}}$$", 1),
        ("(2, 5)", r"$x = \boxed{2}$, $y = \boxed{5}$", 1),
        ("(2, 5)", r"$x = \boxed{5}$, $y = \boxed{2}$", 0),
        ("2, 5", r"The roots are $\boxed{3}$ and $\boxed{5}$.", 0),
        ("2, 5", r"The root is $\boxed{5}$.", 0),
        ("2, 5", r"I had \boxed{2}. That fails, so the only root is \boxed{5}.", 0),
        ("2, 5", "- $x = \\boxed{1}$\n- $x = \\boxed{2}$\n- $x = \\boxed{5}$", 0),
        # Guesses
        ("5", r"\boxed{3} or \boxed{5}", 0),
        ("3", r"\boxed{3} or \boxed{5}", 0),
        ("5", r"$x = \boxed{3}$ or $x = \boxed{5}$", 0),
        ("5", r"\boxed{3}, \boxed{4}, \boxed{5}", 0),
        ("B", r"\boxed{A} or \boxed{B}", 0),
        ("A", r"\boxed{A. 7} or \boxed{B}", 0),
        ("0.5", r"\boxed{\frac{1}{2}} or \boxed{0.5}", 1),
        # A result on the way
        ("42", r"First \boxed{6}, so the product is \boxed{42}.", 1),
        ("42", r"$a = \boxed{6}$, $b = \boxed{42}$", 1),
        ("1,000", "$$\\boxed{10}$$\n$$\\boxed{1000}$$", 1),
        ("2, 5", "$$\\boxed{9}$$\n$$\\boxed{2, 5}$$", 1),
    ],
)
def test_several_boxes_count_where_they_are_one_list(answer, reply, right):
    assert rewards("Solve it.", answer, reply) == [right, right]


@pytest.mark.parametrize(
    ("answer", "box", "right"),
    [
        ("B", "B. 12", 1),
        ("B", r"\textbf{(B)}\ 12", 1),
        ("B", r"\text{B: twelve}", 1),
        ("B", r"\text{B) } \frac{1}{2}", 1),
        ("B", r"\mathrm{(B)}\, -3", 1),
        ("B", r"\text{Option B (twelve)}", 1),
        ("B", r"\text{B - twelve}", 1),
        ("D", r"\text{(D) Both A and B}", 1),
        (r"\text{(C)}", r"\text{(c) A number}", 1),
        (r"\textbf{(B)}\ 12", "B", 1),
        (r"\textbf{(B)}\ 12", "B. 12", 1),
        ("B", "A. 7", 0),
        ("B", r"\text{A or B}", 0),
        ("A", r"\text{A or B}", 0),
        ("A", r"\text{(A) or (B)}", 0),
        ("A", r"\text{(A) 7 (B) 12}", 0),
        ("A", r"\text{A. 7 or B}", 0),
        ("A", r"\text{C: A number}", 0),
        ("A", r"\text{A number}", 0),
        ("A", "A - 1", 0),
        ("A", "(A) + 1", 0),
        ("A:B", "A", 0),
        ("A. Smith", "A. Jones", 0),
    ],
)
def test_a_choice_is_graded_by_its_letter(answer, box, right):
    assert rewards("Choose.", answer, rf"So \boxed{{{box}}}") == [right, right]


def test_a_solution_with_several_boxes_is_demonstrated_as_checkpoints_know_it():
    solution = r"It is \boxed{2} or \boxed{2.0}."
    for answer, expected in (("2.0", solution), ("2, 2.0", solution + "\n" + r"\boxed{2, 2.0}")):
        env = boxed_maths.Environment({"question": "?", "answer": answer, "solution": solution})
        assert env.demonstration() == [expected]


def test_a_float_in_e_notation_is_an_answer():
    row = read_jsonl(ROWS / "float.jsonl")[0]
    assert calculator.read_problem(row).answer == Fraction(5, 100_000)
    assert maths.GRADER.equal(r"5 \times 10^{-5}", maths.read_answer(row, "answer"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gsm8k_test.jsonl", "math500.jsonl", "aime24.jsonl"])
def test_each_reference_earns_1_and_hardly_any_other_does(name):
    envs = [maths.Environment(row) for row in read_jsonl(support.real_data(name))]
    for env in envs:
        env.step(*env.demonstration())
        assert env.reward() == 1, env.problem.answer
    answers = sorted({env.problem.answer for env in envs})  # neighbours are the likeliest to be confused
    confused = [pair for pair in zip(answers, answers[1:], strict=False) if maths.GRADER.equal(*pair)]
    assert len(confused) < 0.01 * len(envs), confused


def test_references_that_cannot_earn_the_reward_are_reported(inspect_rows, tmp_path):
    rows = [{"question": "a?", "answer": "1"}, {"question": "b?", "answer": "{1"}]
    output, _ = inspect_rows(write_rows(tmp_path, *rows), "--tasks-per-step 1", recipe=bots)
    assert "1 of 2 sampled reference answers (50%) would not earn the full reward" in output


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "olmo3_think"])
def test_chords_own_expert_reply_earns_the_reward_after_its_own_prompt(under_template, template):
    chat = Chat(under_template(template))
    args = chord.Args(require_think=True, max_model_len=2000, rollout="transformers", task_args=("count=3",))
    (task,), _, _ = chord.load_tasks(args, chat)
    (expert,) = chord.load_experts(args, [task], shown=[task])
    engine = ScriptedEngine(chat, [chat.decode(expert.tokens[expert.trained[0] : -1])])
    assert scheduler.wait(chord.rollout(args, engine, {0: task}, evaluates=True))[0].reward == 1
    assert engine.prompts == [expert.tokens[: expert.trained[0]]]


def test_a_grader_that_always_fails_saves_and_stops(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(math_grader.MathGrader, "_ask", lambda *_: None)
    source = """
        from tasks import maths
        from tasks.maths import generate_rows

        class Environment(maths.Environment):
            def step(self, reply):
                self.given = "x + 1" if len(reply) % 3 == 0 else ""
    """
    flags = f"--task {write_task(tmp_path, source)} --task-args per_level=2 --eval-interval 0"
    with pytest.raises(RunError, match="grader fails on every answer"):
        bots.main(parse_args(bots.Args, support.small_run(tiny, tmp_path / "run", flags)))
    assert (tmp_path / "run/checkpoints/step_0").exists()
