"""A user's task file, written against the contract of 2c01ac2: a tool, a second chance, and a reward in parts."""


def meaning_of(word):
    number = int(word.removeprefix("word"))
    return f"meaning{number * 37 % 101}"


def generate_rows(size):
    return [{"word": f"word{number}"} for number in range(size)]


def look_up(word: str) -> str:
    """Find a word in the glossary.

    Args:
        word: The word to find.
    """
    return meaning_of(word)


class Environment:
    tools = (look_up,)

    def __init__(self, row):
        self.word = row["word"]
        self.correct = False
        self.reminders = 0

    def prompt(self):
        return [{"role": "user", "content": f"What does {self.word} mean?"}]

    def step(self, reply):
        if "meaning" not in reply:
            self.reminders += 1
            return "Reply with the meaning."
        self.correct = meaning_of(self.word) in reply.split()
        return None

    def reward(self):
        return {"right": float(self.correct), "reminders": -0.1 * self.reminders}
