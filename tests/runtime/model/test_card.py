"""An export's model card."""

import json
import sys

import pytest
import support
from huggingface_hub import ModelCard
from scripted_engine import write_task

from cleanrft.export import export
from runtime.model.card import write_card
from utils import redaction


@pytest.mark.slow
def test_each_export_names_its_command_base_task_and_score_and_no_secret(train, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})
    task = write_task(tmp_path, support.NOISY_TASK.read_text() + "\ndef configure(api_key): pass\n")
    flags = f"--task {task} --task-args api_key=open-sesame --lora-rank 2 --eval-interval 1 --save-interval 1 --resume"
    for steps in (1, 2):
        words = f"{flags} --total-steps {steps}"
        monkeypatch.setattr(sys, "orig_argv", ["/env/python", "-u", "/project/mine.py", *words.split()])
        metrics = train(words)
    export(tmp_path / "run/checkpoints/step_1", tmp_path / "first")
    export(tmp_path / "run/final", tmp_path / "merged")

    for name, step in {"first": 1, "run/final": 2, "merged": 2}.items():
        card = ModelCard.load(tmp_path / name / "README.md")
        assert card.text.count("    accelerate launch mine.py --task") == step and card.data.base_model is None
        assert f"model: {tiny}" in card.text and f"task: {task}" in card.text
        assert f"eval/reward: {metrics[step]['eval/reward']:.4g}\n" in card.text and "eval/n: 5" in card.text
        assert "api_key=<hidden>" in card.text and "open-sesame" not in card.text


def test_an_earlier_releases_secret_is_hidden_and_markup_stays_text(tmp_path):
    start = {"step": 0, "command": "python -u sft.py --task-args password=in-the-clear", "source": {}}
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 2, "starts": [start]}))
    write_card(tmp_path, tmp_path, 3, {"model": "org/base", "dataset": "a\n<script>"})
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "org/base" and "in-the-clear" not in card.text and "\n    <script>" in card.text
