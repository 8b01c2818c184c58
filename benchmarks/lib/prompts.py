"""Generated text for the speed benchmarks, with about the lengths of GSM8K, of BFCL's tool lists and of OASST."""

import json
import random

from utils.chat import Message

# One token each in common vocabularies, so that a count of words is a count of tokens.
NOUNS = ["farmer", "teacher", "baker", "driver", "garden", "river", "market", "village"]
NOUNS += ["letter", "basket", "window", "kitchen", "horse", "train", "ticket"]
VERBS = ["buys", "sells", "finds", "counts", "paints", "carries", "needs", "keeps"]
SENTENCE_TOKENS = 9


def text(rng: random.Random, tokens: int) -> str:
    sentences = []
    for _ in range(max(tokens // SENTENCE_TOKENS, 1)):
        subject, thing, place = rng.sample(NOUNS, 3)
        sentences.append(f"The {subject} {rng.choice(VERBS)} a {thing} near the {place}.")
    return " ".join(sentences)


def question(number: int) -> list[Message]:
    """About 65 tokens. It asks for a story, so that replies run to their limit."""
    rng = random.Random(number)
    return [{"role": "user", "content": f"{text(rng, rng.randint(25, 100))} Go on with this story."}]


def tool_request(number: int) -> list[Message]:
    """A list of two to four tools in about 325 tokens, and a request of about 30."""
    rng = random.Random(number)
    tools = []
    for name in rng.sample(NOUNS, 2 + number % 3):
        properties = {noun: {"type": "string", "description": text(rng, 9)} for noun in rng.sample(NOUNS, 3)}
        parameters = {"type": "object", "properties": properties}
        tools.append({"name": f"find_{name}", "description": text(rng, 9), "parameters": parameters})
    system = {"role": "system", "content": f"You can call these functions:\n{json.dumps(tools)}"}
    return [system, {"role": "user", "content": f"{text(rng, 27)} Go on with this story."}]


def conversation(number: int) -> list[Message]:
    """One or two turns. A question has about 25 tokens, and a reply 10 to 400."""
    rng = random.Random(number)
    messages = []
    for _ in range(rng.choice([1, 2, 2])):
        messages.append({"role": "user", "content": text(rng, rng.randint(10, 50))})
        messages.append({"role": "assistant", "content": text(rng, rng.randint(10, 400))})
    return messages
