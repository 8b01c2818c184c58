"""Settings that reach vLLM through --vllm-args."""

import pytest

import grpo_multistep as grpo
from runtime.engine import servers
from utils.config import parse_args
from utils.errors import RunError


def resolved(tiny, flags):
    args = parse_args(grpo.Args, f"--model {tiny} --task calculator --max-model-len 512 {flags}".split())
    grpo.resolve_args(args)
    return args


@pytest.mark.vllm
def test_every_setting_of_the_script_is_refused_before_any_weights_load(tiny):
    for name in grpo.vllm_settings(resolved(tiny, "--rollout colocate")):
        with pytest.raises(RunError, match=f"the run sets {name} itself"):
            resolved(tiny, f"--rollout colocate --vllm-args {name.replace('_', '-')}=1")
    with pytest.raises(RunError, match="no setting kv_cache_type"):
        resolved(tiny, "--rollout server --vllm-args kv_cache_type=fp8")


@pytest.mark.parametrize("flags", ["--rollout transformers", "--inspect --server-url http://127.0.0.1:1"])
def test_settings_that_would_reach_no_engine_are_refused(tiny, flags):
    with pytest.raises(RunError, match="this run starts none"):
        resolved(tiny, f"{flags} --vllm-args max_num_seqs=4")


@pytest.mark.vllm
def test_a_server_reads_each_setting_as_it_was_given():
    from vllm.engine import arg_utils

    given = ("max-num-seqs=4", "hf_overrides={tie: true}", "cudagraph_capture_sizes=[1, 2]")
    settings = servers.device_settings(grpo.Args(vllm_args=given))
    parser = arg_utils.EngineArgs.add_cli_args(arg_utils.FlexibleArgumentParser())
    read = parser.parse_args([word for name, value in settings.items() for word in servers._as_words(name, value)])
    assert (read.max_num_seqs, read.hf_overrides, read.cudagraph_capture_sizes) == (4, {"tie": True}, [1, 2])
