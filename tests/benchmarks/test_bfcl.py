import pytest
import support

from benchmarks import bfcl


def chosen(accepted):
    """The reference's first option for each argument, leaving out those that have none."""
    if isinstance(accepted, list):
        return [chosen(item) for item in accepted]
    if not isinstance(accepted, dict):
        return accepted
    options = {key: [option for option in values if option != ""] for key, values in accepted.items()}
    return {key: chosen(values[0]) for key, values in options.items() if values}


@pytest.mark.parametrize("category", bfcl.CATEGORIES[:3])
def test_every_reference_answer_is_right_and_a_changed_one_is_wrong(category):
    questions = bfcl.load_questions(support.real_data("bfcl"), category)
    assert len(questions) >= 200
    wrong = []
    for question in questions:
        calls = [{"name": n, "arguments": chosen(a)} for call in question["ground_truth"] for n, a in call.items()]
        wrong += [question["id"]] * (not bfcl.is_right(calls, question))
        assert not bfcl.is_right(calls[1:], question) and not bfcl.is_right(calls + calls[:1], question)
        for key, value in calls[0]["arguments"].items():
            changed = value + 12345 if type(value) in (int, float) else "something else"
            call = calls[0] | {"arguments": calls[0]["arguments"] | {key: changed}}
            assert not bfcl.is_right([call, *calls[1:]], question)
    assert wrong == []


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        ({"city": "new-york", "days": 2}, True),
        ({"city": "NYC", "days": 2, "depth": 1}, True),
        ({"city": "NYC", "days": 2.0}, False),
        ({"city": "NYC", "days": "2"}, False),
        ({"city": "NYC", "days": 2, "depth": True}, False),
        ({"city": "NYC"}, False),
        ({"city": "NYC", "days": 2, "extra": 1}, False),
        ([], False),
    ],
)
def test_matching_rules(arguments, right):
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}, "depth": {"type": "float"}}
    question = {
        "function": [{"name": "f", "parameters": {"properties": properties, "required": ["city"]}}],
        "ground_truth": [{"f": {"city": ["New York", "NYC"], "days": [2], "depth": ["", 1.0]}}],
    }
    assert bfcl.is_right([{"name": "f", "arguments": arguments}], question) == right


def test_irrelevance_expects_no_call():
    replies = [None, [], [{"name": "f", "arguments": {}}]]
    assert [bfcl.is_right(calls, {"ground_truth": []}) for calls in replies] == [True, True, False]
