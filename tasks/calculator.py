"""Word problems, and a calculator that does one operation a call. It reads rows of GSM8K too.

accelerate launch grpo_multistep.py --config configs/grpo_multistep/word_problems.yaml
"""

import operator
import random
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from utils.chat import Message, alternating, strip_reasoning
from utils.data import UnusableRow, answer_cell, text_cell

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# The bounded digits bound the calculator's time and the size of its result.
NUMBER = r"-?\$?(?:[0-9]{1,3}(?:,[0-9]{3}){1,6}|[0-9]{1,20}|(?=\.[0-9]))(?:\.[0-9]{1,20})?"
NAMES = ["Ben", "Eva", "Leo", "Mia", "Omar", "Sara", "Tom", "Zoe"]
THINGS = ["beads", "books", "cards", "coins", "eggs", "shells", "stamps", "tickets"]
EVENTS = {"+": ["finds {} more", "buys {} more", "gets {} more"], "-": ["loses {}", "sells {}", "gives away {}"]}
SYSTEM_PROMPT = "Solve the problem with the calculator."
WORKED_EXAMPLES = [  # user and assistant in turn; given only one, a small model copies its signs
    "Kim has 630 cups. Kim buys 245 more. Kim sells 118. How many cups does Kim have?",
    *["<calc>630 + 245 - 118</calc>", "875 - 118", "<calc>875 - 118</calc>", "757", "<answer>757</answer>"],
    "Ana has 214 pens. Ana loses 67. Ana finds 135 more. Ana gives away 51. How many pens does Ana have?",
    *["<calc>214 - 67 + 135 - 51</calc>", "147 + 135 - 51", "<calc>147 + 135 - 51</calc>", "282 - 51"],
    *["<calc>282 - 51</calc>", "231", "<answer>231</answer>"],
    "Raj has 452 hats. Raj gets 93 more. How many hats does Raj have?",
    *["<calc>452 + 93</calc>", "545", "<answer>545</answer>"],
    "Ian has 905 nuts. Ian sells 402. How many nuts does Ian have?",
    *["<calc>905 - 402</calc>", "503", "<answer>503</answer>"],
]

Step = tuple[str, Fraction | None]  # an operator and its right operand


@dataclass(frozen=True)
class Problem:
    question: str
    answer: Fraction
    steps: tuple[Step, ...] = ()  # those of a correct solution, if one is known


def parse_number(text: str) -> Fraction | None:
    match = re.fullmatch(rf"\+?({NUMBER})\.?", text.strip())
    return Fraction(re.sub("[$,]", "", match[1])) if match else None


def calculate(expression: str) -> tuple[Step | None, str]:
    """Do one operation, the first by precedence. Returns that step, and the expression that is left or an error."""
    # A sign is an operator where it follows a digit, and otherwise belongs to a number.
    parts = re.split(r"(?<=[0-9])\s*([-+*/])\s*", expression.strip())  # number, operator, number, ...
    numbers = [parse_number(part) for part in parts[0::2]]
    symbols = parts[1::2]
    if not symbols or None in numbers:
        return None, "error: write numbers joined by + - * /"

    first = next((index for index, symbol in enumerate(symbols) if symbol in "*/"), 0)
    left, symbol, right = numbers[first], symbols[first], numbers[first + 1]
    if symbol == "/" and right == 0:
        return None, "error: division by zero"
    result = OPERATIONS[symbol](left, right)
    before, after = parts[: 2 * first], parts[2 * first + 3 :]
    return (symbol, right), " ".join([*before, as_decimal(result, places=8), *after])


def calculator(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Numbers joined by + - * /
    """
    if len(expression) > 200:
        raise ValueError("the expression is too long")
    while True:
        step, expression = calculate(expression)
        if step is None:
            raise ValueError(expression.removeprefix("error: "))
        if " " not in expression:  # one number is left
            return expression


def worked_example(question: str, expression: str) -> list[dict[str, Any]]:
    """Messages in which `calculator` answers a question."""
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    result = calculator(expression)
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


def last_number(text: str) -> Fraction | None:
    numbers = re.findall(NUMBER, text)
    return parse_number(numbers[-1]) if numbers else None


def as_decimal(number: Fraction, places: int = 20) -> str:
    if number.denominator == 1:
        return str(number)
    exact = Decimal(number.numerator) / number.denominator
    return f"{exact:.{places}f}".rstrip("0").rstrip(".")


def generate_rows(count: int = 3000) -> list[dict[str, str]]:
    """Distinct problems that take one, two and three calculator calls in turn. They are the same in every run."""
    rng = random.Random(0)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        row = _word_problem(rng, operations=1 + len(rows) % 3)
        rows.setdefault(row["question"], row)
    return list(rows.values())


def held_out_rows(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """The first tenth, any part of which has as many problems of each length."""
    return rows[: len(rows) // 10 or 1]


def _word_problem(rng: random.Random, operations: int) -> dict[str, str]:
    name = rng.choice(NAMES)
    things = rng.choice(THINGS)
    total = rng.randint(300, 999)
    question = f"{name} has {total} {things}."
    solution = ""
    for _ in range(operations):
        sign = rng.choice("+-")
        amount = rng.randint(20, 499 if sign == "+" else total // 2)
        result = OPERATIONS[sign](total, amount)
        solution += f"<<{total}{sign}{amount}={result}>> "
        total = result
        question += f" {name} {rng.choice(EVENTS[sign]).format(amount)}."
    question += f" How many {things} does {name} have?"
    return {"question": question, "answer": f"{solution}#### {total}"}


def after_hashes(solution: str) -> str:
    """The line that follows GSM8K's `####`, or all of a text that has none."""
    _, found, rest = solution.rpartition("####")
    return rest.strip().partition("\n")[0].strip() if found else solution.strip()


def read_problem(row: dict[str, Any]) -> Problem:
    """A problem with a number for its answer, or with a solution as GSM8K writes it."""
    question = text_cell(row, "question")
    solution = answer_cell(row, "answer")
    answer = parse_number(after_hashes(solution))
    if answer is None:
        raise UnusableRow("the answer is not a number and does not end in `#### number`")
    calculations = " ".join(re.findall(r"<<([^=<>]*)=", solution))  # as in <<48/2=24>>
    steps = [(symbol, parse_number(number)) for symbol, number in re.findall(rf"([-+*/])({NUMBER})", calculations)]
    return Problem(question, answer, tuple(steps))


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.problem = read_problem(row)
        self.steps: list[Step | None] = []  # None for a call that failed
        self.correct = False

    def prompt(self) -> list[Message]:
        return [{"role": "system", "content": SYSTEM_PROMPT}, *alternating([*WORKED_EXAMPLES, self.problem.question])]

    def step(self, reply: str) -> str | None:
        """The observation that follows a reply, or None to end the episode. The reply's first tag decides."""
        action = re.search(r"<(?P<tag>calc|answer)>(?P<text>[^<]{0,200})</(?P=tag)>", strip_reasoning(reply))
        if action and action["tag"] == "calc":
            step, observation = calculate(action["text"])
            self.steps.append(step)
            return observation
        self.correct = action is not None and parse_number(action["text"]) == self.problem.answer
        return None

    def reward(self) -> float:
        """1 for the right answer. Otherwise up to 0.8 for the solution's steps: a slope for a weak model to climb."""
        if self.correct:
            return 1.0
        shared_steps = Counter(self.steps) & Counter(self.problem.steps)
        return 0.8 * shared_steps.total() / max(len(self.steps), len(self.problem.steps), 1)

    def demonstration(self) -> list[str]:
        return [f"<answer>{as_decimal(self.problem.answer)}</answer>"]

    def split_key(self) -> str:
        return self.problem.question
