"""The SFT recipe, killed while the checkpoint of step FAULT is being written and training has moved on."""

import os
import signal
import time

import sft_fsdp as sft
from utils.checkpoint import Checkpoints
from utils.lifetime import run_program

real_publish = Checkpoints._publish


def publish(self, partial, step, *rest):
    if str(step) == os.environ["FAULT"]:
        while f'"step": {step + 1},' not in (self.folder.parent / "metrics.jsonl").read_text():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    real_publish(self, partial, step, *rest)


Checkpoints._publish = publish
run_program(lambda: sft.main(sft.parse_args(sft.Args)))
