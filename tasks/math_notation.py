"""What math-verify gets wrong or cannot read, settled before it is asked. All algebra is left to it."""

import re

from utils.data import without_exponent

TEXT = r"\\(?:text|textbf|textrm|mathrm|mbox)\s*\{([^{}]*)\}"
UNIT_NAMES = {"centimeter": "cm", "meter": "m", "kilometer": "km", "millimeter": "mm", "kilogram": "kg", "gram": "g"}
UNIT_NAMES |= {"inch": "in", "inche": "in", "feet": "ft", "foot": "ft", "second": "s", "minute": "min", "hour": "h"}
THOUSANDS_COMMA = re.compile(r"\{,\}|(?<=\d),(?:\\!\s*)?(?=\d{3}(?!\d))")
PART_SEPARATOR = re.compile(r"(?<!\\)[,;]|\b(?:and|or)\b|\\pm\b|±")
STYLE = re.compile(r"\\(?:text|math)(?:bf|rm|it)?(?![a-z])|\\mbox|\\q?quad|\\[,;: ]|[{}$~*]")
CHOICE_LETTER = re.compile(r"(?:(?:[Oo]ption|[Cc]hoice) )?(\([A-Ja-j]\)|[A-J]\b)")
# "B. 12", "(B) twelve" and "B (12)" name an option. "B + 1", "A:B" and "A number" do not.
OPTION_TEXT = re.compile(r"[.:)]?$|[.:)] |[.:)]?\d| [\d(]| [-\u2013\u2014] [a-zA-Z]{2}|(?<=\)) (?![-+/^=] )")
# A further choice has a label of its own, or is the first letter to be named and follows a comma or the like.
FURTHER_CHOICE = re.compile(r"(?<!\w)(?:\([A-J]\)|[A-J][.:)] )|^[^A-J]*(?:[,;/]|\bor\b|\band\b) ?[A-J]\b")


def as_latex(answer: str) -> str:
    """Without degrees and e-notation."""
    answer = re.sub(r"°|\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree\b", "", answer)
    return re.sub(r"(?<![\w.])\d+(?:\.\d*)?[eE][-+]?\d{1,3}(?![\w.])", _expanded, answer)


def _expanded(match: re.Match[str]) -> str:
    is_whole_answer = match.string.strip().lstrip("-+") == match[0]
    may_be_eulers_number = re.fullmatch(r"\d+e[-+]\d", match[0])  # as in 2e-1
    return match[0] if may_be_eulers_number and not is_whole_answer else without_exponent(match[0])


def count_parts(answer: str) -> int:
    """How many values it lists, such as roots or coordinates."""
    return 1 + len(PART_SEPARATOR.findall(THOUSANDS_COMMA.sub("", answer)))


def _words(answer: str) -> str | None:
    text = re.sub(TEXT, r"\1", answer).strip().removesuffix(".")
    return " ".join(text.split()) if re.fullmatch(r"[^\W\d_]{2,}(?:\s+[^\W\d_]+)*", text) else None


def _unit(answer: str) -> str | None:
    match = re.search(rf"[\d}}]\s*(?:\\[,; ]|~)?\s*{TEXT}(?:\^\{{?\d\}}?)?\s*$", answer)
    if not match or not match[1].strip():
        return None
    name = match[1].strip(" .").casefold().replace("metre", "meter")
    singular = name.removesuffix("s") if len(name) > 3 else name
    return UNIT_NAMES.get(singular, singular)


def _choice(answer: str) -> tuple[str, str] | None:
    """The letter of the one option that it names, and any text after that letter."""
    plain = " ".join(STYLE.sub(" ", answer).split())
    letter = CHOICE_LETTER.match(plain)
    if not letter or not OPTION_TEXT.match(plain, letter.end()):
        return None
    text = plain[letter.end() :]
    if FURTHER_CHOICE.search(text):
        return None
    return letter[1].strip("()").upper(), text.strip(" .:)")


def _verdict_on_choices(given: str, truth: str) -> bool | None:
    given_choice, true_choice = _choice(given), _choice(truth)
    if not given_choice or not true_choice:
        return None
    (given_letter, given_text), (true_letter, true_text) = given_choice, true_choice
    if given_text and true_text and given_text != true_text:  # these may be no options, as with "A. Smith"
        return None
    return given_letter == true_letter


def verdict_by_notation(given: str, truth: str) -> bool | None:
    """None leaves it to math-verify, which reads a word as a product of letters, and drops units."""
    if given.strip() == truth.strip():
        return True
    same_choice = _verdict_on_choices(given, truth)
    if same_choice is not None:
        return same_choice
    word = _words(truth)
    if word:
        if word.casefold() == (_words(given) or "").casefold():
            return True
        is_product = word.islower() and list(word) == sorted(word)  # such as xy
        if not is_product:
            return False
    if _unit(given) and _unit(truth) and _unit(given) != _unit(truth):
        return False
    return None
