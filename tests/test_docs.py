import dataclasses
import importlib
import json
import os
import re
import subprocess
import sys

from scripted_engine import play
from support import ROOT, read_jsonl

from benchmarks import tables
from runtime.chat.template import Chat
from runtime.engine.servers import LAUNCHER_VARIABLES
from tasks import shop


def test_the_guide_trains_an_agent_in_an_empty_folder(tiny, tmp_path):
    guide = (ROOT / "docs" / "own_task.md").read_text()
    code, commands = (re.search(rf"```{language}\n(.*?)```", guide, re.S)[1] for language in ("python", "sh"))
    assert len([line for line in code.splitlines() if line]) <= 25
    (tmp_path / "sales.py").write_text(code)
    smaller = f"--model {tiny} --rollout transformers --max-model-len 1000 --max-response-tokens 8 --total-steps 1"
    smaller += " --eval-size 10"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    environment["PYTHONPATH"] = str(ROOT)
    for command in commands.splitlines():
        words = [sys.executable, "-m", *command.split(), *smaller.split()]
        ran = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0 and "Tool calls are in the text format" in ran.stdout, ran.stdout + ran.stderr
    assert [step["eval/n"] for step in read_jsonl(tmp_path / "runs/grpo_multistep/metrics.jsonl")] == [10, 10]
    assert (tmp_path / "runs/grpo_multistep/final/adapter_model.safetensors").exists()

    row = shop.generate_rows()[0]
    for sql, reward in ((row["query"], 1), ("SELECT 1", 0), ("DROP TABLE sales", 0)):
        call = f"<tool_call>{json.dumps({'name': 'query', 'arguments': {'sql': sql}})}</tool_call>"
        episode, _ = play(Chat(tiny), tmp_path / "sales.py", [call, "That is it."], row=row)
        assert episode.reward == reward


def test_the_migration_tables_name_flags_that_exist():
    for section in (ROOT / "docs" / "migrating.md").read_text().split("\n## ")[1:]:
        recipes = [importlib.import_module(name) for name in re.findall(r"`(\w+)\.py`", section.splitlines()[0])]
        known = {field.name.replace("_", "-") for recipe in recipes for field in dataclasses.fields(recipe.Args)}
        named = set(re.findall(r"--(\w[\w-]+)", section))
        assert named and named - known == set()


def test_links_lead_to_files_and_headings():
    for page in tables.PAGES:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_tables_show_the_stored_results():
    assert [page.name for page in tables.PAGES if tables.rebuilt(page) != page.read_text()] == []
