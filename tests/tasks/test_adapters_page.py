"""The commands of docs/adapters.md train, with the files that the page shows."""

import re
import shlex

import psutil
import pyarrow
import pyarrow.parquet
import pytest
import support
from adapter_support import write_rows

import grpo_multistep as grpo
from tasks.mcp_tools import connect
from utils.config import parse_args

PAGE = (support.ROOT / "docs/adapters.md").read_text()
COMMANDS = re.findall(r"```sh\ncleanrft run grpo_multistep (.*)", PAGE)


@pytest.mark.slow
@pytest.mark.parametrize("flags", COMMANDS, ids=[shlex.split(flags)[1] for flags in COMMANDS])
def test_each_command_trains(flags, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(support.ROOT / "examples")
    for name, code in re.findall(r"Save this as `(.*?)`.*?```python\n(.*?)```", PAGE, re.S):
        (tmp_path / name).write_text(code)
    rows = [{"prompt": [{"role": "user", "content": f"What is {n} + 1?"}], "solution": f"{n + 1}"} for n in range(20)]
    write_rows(rows, "problems.jsonl")
    rows = [row | {"data_source": "sums", "reward_model": {"ground_truth": row["solution"]}} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    before = set(psutil.Process().children())
    grpo.main(parse_args(grpo.Args, support.small_run(tiny, tmp_path / "run", f"{flags} --total-steps 1")))
    for child in set(psutil.Process().children()) - before:  # a real run's guard does that
        child.kill()
        child.wait()
    connect.cache_clear()
    step = support.read_jsonl(tmp_path / "run/metrics.jsonl")[1]
    assert step["episodes/failed"] == step["eval/failures"] == 0 < step["tokens/sampled"]
