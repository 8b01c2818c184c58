"""The inputs in faults/, which once trained on the wrong thing or were refused, and fixtures that read them.

A test module takes the fixtures with `pytest_plugins = ["fault_inputs"]`. PYTEST_DONT_REWRITE: it imports us first.
"""

import json
import re

import pytest
import support
import templates

import sft_fsdp as sft
from utils.config import parse_args

FAULTS = support.ROOT / "tests" / "faults"
ROWS = FAULTS / "rows"


@pytest.fixture
def under_template(tiny, tmp_path):
    """The folder of the tiny tokenizer under a chat template."""
    return lambda template, *special: templates.save_family(tiny, tmp_path / "family", template, special)


@pytest.fixture
def inspect_rows(tiny, capsys):
    """What `--inspect` prints, and the trained spans in it."""

    def run(source, flags="", model=tiny, recipe=sft):
        source = ROWS / source if isinstance(source, str) else source
        flags += " --eval-share 0" if recipe is sft else f" --eval-dataset {source} --rollout transformers"
        command = f"--model {model} --dataset {source} --inspect --max-model-len 2000 {flags}"
        recipe.main(parse_args(recipe.Args, command.split()))
        output = capsys.readouterr().out
        blocks = re.findall(r"(?:^trained \| .*\n)+", output, re.MULTILINE)
        spans = [re.sub(r"^trained \| |\n", "", block, flags=re.MULTILINE) for block in blocks]
        plain = re.sub(r"\n(?:trained| masked) \| ", "", output)
        return plain.replace("↵", "\n"), [span.replace("↵", "\n") for span in spans]

    return run


def write_rows(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"
