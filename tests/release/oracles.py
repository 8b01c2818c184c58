"""Players that read a prompt and write a reply: right, partly right, wrong or malformed.

A random model earns nothing in a real environment, and equal rewards give no gradient. An oracle gets the contents of
the prompt's messages and a seeded generator. It imports nothing of the project, so it plays the same in every tree.
"""

import json
import math
import re

LOSSES = ("loses", "sells", "gives away")
WISHES = {  # a tool, and the words that ask for it
    "get_weather": r"weather in (?P<city>\w+) in (?P<days>\d+) days",
    "book_table": r"table for (?P<guests>\d+) on (?P<day>\w+)",
    "send_money": r"pay (?P<person>\w+) (?P<amount>\d+) euros",
    "set_timer": r"remind me of the (?P<label>\w+) in (?P<minutes>\d+) minutes",
}


def since_last(pattern, messages):
    """The last message that matches, and those after it. Worked examples come before the real question."""
    start = max(index for index, message in enumerate(messages) if re.search(pattern, message))
    return messages[start], messages[start + 1 :]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def calculator(messages, rng):
    question, later = since_last("How many", messages)
    start = int(re.search(r"has (\d+)", question)[1])
    events = re.findall(r"(finds|buys|gets|loses|sells|gives away) (\d+)", question)
    changes = [-int(amount) if verb in LOSSES else int(amount) for verb, amount in events]
    calls_made = len(later) // 2
    total = start + sum(changes[:calls_made])
    if calls_made < len(changes):
        change = changes[calls_made]
        right = f"<calc>{total} {'-' if change < 0 else '+'} {abs(change)}</calc>"
    else:
        right = f"<answer>{total}</answer>"
    mistakes = [f"<answer>{total + 1}</answer>", f"<calc>{total} * 2</calc>", "<calc>many</calc>", f"It is {total}"]
    return right if rng.random() < 0.7 else rng.choice(mistakes)


def boxed_sums(messages, rng):
    question, _ = since_last("What is", messages)
    left, symbol, right = re.search(r"(\d+) ([-+*]) (\d+)", question).groups()
    numbers = [int(left), -int(right) if symbol == "-" else int(right)]
    result = math.prod(numbers) if symbol == "*" else sum(numbers)
    replies = [rf"\boxed{{{result}}}", rf"\boxed{{{result + 1}}}", f"It is {result}", rf"\boxed{{{result}"]
    return rng.choices(replies, weights=[4, 3, 2, 1])[0]


def tool_calls(messages, rng):
    request, _ = since_last("^Please", messages)
    calls = []
    for name, wish in WISHES.items():
        if found := re.search(wish, request):
            arguments = {key: int(text) if text.isdigit() else text for key, text in found.groupdict().items()}
            calls.append({"name": name, "arguments": arguments})
    blocks = [json.dumps(calls), json.dumps(calls[1:]), json.dumps(calls)[:-2]]  # right, a call short, and no JSON
    block = rng.choices(blocks, weights=[4, 1, 1])[0]
    thinks = "<think>" in messages[0] and rng.random() < 0.8
    thought = "<think>It fits.</think>" if thinks else ""
    return f"{thought}<tool_call>{block}</tool_call>"


def mail(messages, rng):
    asked = r"What is the (\w+) for (\w+)\?"
    question, later = since_last(asked, messages)
    topic, project = re.search(asked, question).groups()
    results = "\n".join(later[1::2])
    found = re.findall(r'"message_id": "(m\d+)"', results)
    facts = re.findall(r'"body": "We settled on (.+?)\. Ref', results)
    if facts:
        right = call("answer", answer=facts[-1], sources=found[-1:])
    elif found:
        right = call("read", message_id=rng.choice(found))
    else:
        right = call("search", keywords=[project, topic])
    mistakes = [
        call("answer", answer="no", sources=found[:1]),
        call("answer", answer="I don't know", sources=[]),
        call("read", message_id="m0"),
        call("search", keywords=topic),
        call("delete"),
        "Let me see.",
    ]
    return right if rng.random() < 0.7 else rng.choice(mistakes)


def glossary(messages, rng):
    question, later = since_last("What does", messages)
    word = re.search(r"word\d+", question)[0]
    meanings = re.findall(r"meaning\d+", "\n".join(later[1::2]))
    right = f"It is {meanings[-1]}" if meanings else call("look_up", word=word)
    mistakes = ["It is meaning999", "Let me see.", call("look_up", word="tree"), "<tool_call>look_up</tool_call>"]
    return right if rng.random() < 0.6 else rng.choice(mistakes)
