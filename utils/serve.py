"""A vLLM server that a recipe can sample from and send weights to: `python -m utils.serve --model NAME [vLLM's flags]`.

Its weight routes have no authentication, so it listens on loopback unless `--host` says otherwise.
"""

import os
import signal
import sys
import threading


def die_with_parent() -> None:
    """The parent holds our standard input open, and the pipe closes however it ends, SIGKILL included."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    if os.environ.pop("CLEANRFT_DIE_WITH_PARENT", None):
        threading.Thread(target=die_with_parent, daemon=True).start()
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    from vllm.entrypoints.launchers.api_server.entry import main as serve
    from vllm.platforms import current_platform

    flags = ["--host=127.0.0.1", "--logprobs-mode=processed_logprobs", "--generation-config=vllm"]
    flags += ["--language-model-only"]
    if current_platform.is_cpu():
        flags += [
            '--weight-transfer-config={"backend": "gloo"}',
            "--worker-extension-cls=runtime.engine.vllm_cpu.Extension",
        ]
        flags += ["--no-enable-chunked-prefill"]  # a seeded request that is split crashes the engine
    else:
        flags += [
            '--weight-transfer-config={"backend": "nccl"}',
            "--worker-extension-cls=runtime.engine.vllm_worker.Extension",
        ]
    sys.argv[1:1] = flags  # first, so that the user's own flags win
    serve()


if __name__ == "__main__":
    main()
