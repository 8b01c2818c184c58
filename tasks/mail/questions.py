"""Questions about a mailbox: generated with their mail, or read from a data set; and how answers are counted."""

import itertools
import random
import re
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tasks.mail.mailbox import Mailbox
from tasks.mail.message import Mail, timestamp
from utils.data import UnusableRow, text_cell
from utils.episodes import Episode
from utils.errors import RunError

CURRENCIES = "$€£¥₹₩₽"
MAX_SENTENCE_SHARE = 0.1  # of the answers, in a run without a judge
PEOPLE = ["ben", "eva", "leo", "mia", "omar", "sara", "tom", "zoe", "ida", "max", "noor", "raj"]
PROJECTS = ["Orion", "Falcon", "Maple", "Harbor", "Summit", "Cobalt", "Willow", "Atlas", "Ember", "Delta"]
FACTS = {
    "budget": [f"{amount}00 euros" for amount in range(11, 99)],
    "venue": ["Oslo", "Lima", "Rome", "Cairo", "Paris", "Tokyo", "Delhi", "Seoul", "Berlin", "Madrid"],
    "deadline": [f"{month} {day}" for month in ("June", "July", "August") for day in range(1, 29)],
}
# Generated questions are asked on 1 April, so the mail of March holds their answers.
FEBRUARY, MARCH, MAY = 2, 3, 5


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    gold: str  # id of the mail that holds the answer
    inbox: str
    day: str | None  # later mail does not exist yet


def generate_mailbox(inboxes: int, seed: int = 0) -> tuple[list[Mail], list[dict[str, Any]]]:
    """Mail of invented people about three projects each, and a question on each fact.

    Other inboxes hold other facts about the same projects. Some facts replace older ones, and some are replaced after
    the day of their question.
    """
    rng = random.Random(seed)
    id_numbers = rng.sample(range(1000, 10000), 9000)
    mails: list[Mail] = []
    questions = []
    for number in range(inboxes):
        inbox = f"{PEOPLE[number % len(PEOPLE)]}{number // len(PEOPLE)}@example.com"
        for project, topic in itertools.product(rng.sample(PROJECTS, 3), FACTS):
            months = [MARCH] + [month for month in (FEBRUARY, MAY) if rng.random() < 0.2]
            values = rng.sample(FACTS[topic], len(months))
            for month, value in zip(months, values, strict=True):
                mail = {
                    "message_id": f"m{id_numbers[len(mails)]}",
                    "from": f"{rng.choice(PEOPLE)}@example.com",
                    "to": [inbox],
                    "date": f"2024-{month:02}-{rng.randint(1, 28):02}",
                    "subject": f"{project} {topic}",
                    "body": f"We settled on {value}. Ref {rng.randrange(1000)}",
                }
                mails.append(mail)
                if month == MARCH:
                    question = {
                        "question": f"What is the {topic} for {project}?",
                        "answer": value,
                        "message_ids": [mail["message_id"]],
                        "inbox_address": inbox,
                        "query_date": "2024-04-01",
                    }
                    questions.append(question)
    return mails, questions


def read_problem(row: dict[str, Any], mailbox: Mailbox) -> Problem:
    """A row of corbt/enron_emails_sample_questions."""
    message_id = _only_message_id(row)
    date = str(row.get("query_date") or "").strip()
    if date and not (re.match(r"\d{4}-\d\d-\d\d", date) and timestamp(date)):
        raise UnusableRow("'query_date' is not YYYY-MM-DD")
    day = date[:10] or None
    inbox = text_cell(row, "inbox_address").lower()
    for gold in (message_id, f"<{message_id}>"):
        if mailbox.read(inbox, day, gold):
            return Problem(text_cell(row, "question"), text_cell(row, "answer"), gold, inbox, day)
    raise UnusableRow("its mail is not in that inbox by that date")


def _only_message_id(row: dict[str, Any]) -> str:
    ids = row.get("message_ids")
    if not isinstance(ids, list):  # a table holds a list as text
        text = text_cell(row, "message_ids")
        ids = re.findall(r"""[^\s,'"]+""", text[1:-1]) if text.startswith("[") else [text]
    if len(ids) != 1:
        raise UnusableRow("'message_ids' does not name exactly one mail")
    return str(ids[0])


def normalised(text: str) -> list[str]:
    """An answer's words, without case, articles, punctuation and currencies, and with one spelling of each number."""
    return [word for word in _words_and_signs(text) if word not in CURRENCIES]


def _words_and_signs(text: str) -> list[str]:
    words = re.findall(
        rf"[<>≤≥{CURRENCIES}]=?(?=\s*[-\d])|[{CURRENCIES}]|(?:(?<!\w)-(?=\d))?\w+(?:[.,]\d+)*", text.casefold()
    )
    without_articles = [_plain_number(word) for word in words if word not in ("a", "an", "the")]
    return without_articles or words


def _plain_number(word: str) -> str:
    if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?\w*", word):
        word = word.replace(",", "")
    return word.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", word) else word


def same_answer(given: str, reference: str) -> bool:
    """A currency's sign may stand anywhere or be left out, but it may not be another's."""
    signs = [[word for word in _words_and_signs(text) if word in CURRENCIES] for text in (given, reference)]
    return normalised(given) == normalised(reference) and (signs[0] == signs[1] or not all(signs))


def require_matchable(answers: list[str]) -> None:
    """Without a judge only the same words are right, and a sentence has many right wordings."""
    sentences = [answer for answer in answers if _is_sentence(answer)]
    if len(sentences) > MAX_SENTENCE_SHARE * len(answers):
        problem = f"{len(sentences)} of {len(answers)} answers are sentences, such as {sentences[0][:100]!r}"
        advice = "give --judge-model, with --judge-url if an API serves it, or shorten the answers"
        raise RunError(f"{problem}, so a right answer in other words would count as wrong: {advice}")


def _is_sentence(answer: str) -> bool:
    words = len(answer.split())
    return words >= 7 or (words >= 4 and answer.endswith((".", "!")))


def outcome_metrics(prefix: str, episodes: list[Episode]) -> dict[str, float]:
    outcomes = Counter(episode.info.get("outcome", "failure") for episode in episodes)
    return {
        f"{prefix}/accuracy": outcomes["correct"] / len(episodes),
        f"{prefix}/wrong": outcomes["wrong"] / len(episodes),
        f"{prefix}/abstained": outcomes["abstained"] / len(episodes),
        f"{prefix}/unanswered": outcomes["unanswered"] / len(episodes),
        f"{prefix}/source_accuracy": fmean(episode.info.get("cited", False) for episode in episodes),
        f"{prefix}/malformed": fmean(episode.info.get("malformed", False) for episode in episodes),
        f"{prefix}/failures": outcomes["failure"],
    }
