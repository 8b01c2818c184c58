"""`cleanrft export` and `cleanrft report` on folders that earlier releases wrote."""

import pytest
import transformers
from pages import browser, texts, view  # noqa: F401
from test_release import FORMAT_1, FORMAT_2, FORMAT_3, Folders, finished_run
from test_stages import assert_same, logits

from cleanrft import report
from cleanrft.export import export

pytestmark = pytest.mark.slow
RELEASES = [FORMAT_1, FORMAT_2]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, tiny):
    folders = Folders(tmp_path_factory.mktemp("release"), tiny, {"grpo_dapo", "selfplay", "sft"})
    return lambda release, name: finished_run(folders.recorded(release), name)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("name", "role", "final"),
    [
        ("grpo_dapo", None, "final"),  # with LoRA
        ("sft", None, "final"),
        ("selfplay", "answerer", "final"),
        ("selfplay", "generator", "final_generator"),
    ],
)
def test_the_last_checkpoint_exports_as_the_releases_final_model(recorded, tmp_path, release, name, role, final):
    run = recorded(release, name)
    export(run / "checkpoints/step_5", tmp_path / "exported", role=role)
    assert_same(logits(tmp_path / "exported"), logits(run / final))


def test_a_report_keeps_the_releases_apart_and_groups_todays_seeds(recorded, train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    old_runs = [str(recorded(release, "grpo_dapo")) for release in RELEASES]
    for seed in (3, 4):
        train(f"--total-steps 1 --seed {seed}", f"seed_{seed}")
    capsys.readouterr()
    report.main([*old_runs, "seed_3", "seed_4"])
    rows = capsys.readouterr().out.partition("interval accounts for\n")[2].partition("\n\n")[0].splitlines()
    assert len(rows) == 3 and "script=unrecorded" in rows[0] and " 3,4 " in rows[2]
    assert all("(accuracy, step 5)" in row for row in rows[:2])
    report.main([*old_runs, "--episodes", "2"])
    assert capsys.readouterr().out.count("the best episode") == 2


@pytest.mark.parametrize("release", RELEASES)
def test_the_page_shows_what_the_runs_kept(recorded, view, release):  # noqa: F811
    page = view(recorded(release, "grpo_dapo"))
    assert [title.split()[1] for title in texts(page, "h2")] == ["0", "5"] and texts(page, ".episode .reply")
    page = view(recorded(release, "selfplay"))
    assert {"held-out", "generator", "answerer"} <= set(page.locator("#set option").all_text_contents())
    page = view(recorded(release, "sft"))
    assert "eval/loss" in texts(page, "figcaption b") and texts(page, ".trained")


def test_an_email_checkpoint_of_format_3_exports_with_the_prompt_of_its_final_model(tiny, tmp_path):
    run = finished_run(Folders(tmp_path, tiny, {"email"}).recorded(FORMAT_3), "email")
    export(run / "checkpoints/step_5", tmp_path / "exported")
    call = {"function": {"name": "search", "arguments": {"keywords": ["budget"]}}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, [call], tokenize=False)
        for folder in (tmp_path / "exported", run / "final")
    )
    assert ours == theirs and "<tools>" in ours
