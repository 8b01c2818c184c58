import json
from pathlib import Path

import support
import transformers


def test_sampling_settings_without_do_sample_are_exported_as_they_are(train, tmp_path):
    model = Path(support.save_tiny_model(tmp_path / "model"))
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_p": 0.8}))
    train(f"--model {model} --total-steps 1")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "run/final")
    assert (exported.temperature, exported.top_p, exported.eos_token_id) == (0.7, 0.8, [2])
    assert not exported.do_sample
