"""`make test-gpu` in an environment that is not ours."""

import re
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

DOCUMENTED = re.search(r"^pip install (.+)$", (ROOT / "docs/models.md").read_text(), re.M)[1].split()
START = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # none of these can be imported
sys.path[:0] = [".", "tests/lib"]
for file in ("gpu_report", "update_speed", "checkpoint_speed", "../tests/conftest", "../tests/runtime/model/test_gpu"):
    runpy.run_path(f"benchmarks/{file}.py")
"""


def with_requirements(names):
    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def test_missing_packages_are_named_in_one_pip_line():
    without_packages = [sys.executable, "-I", "-S", "benchmarks/gpu_report.py"]
    ran = subprocess.run(without_packages, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 1 and ran.stderr.endswith(f"pip install {' '.join(DOCUMENTED)}\n")


def test_it_starts_with_only_the_documented_packages():
    installed = with_requirements(DOCUMENTED)
    hidden = [
        module
        for module, packages in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, packages)) and not (ROOT / module).exists()
    ]
    ran = subprocess.run([sys.executable, "-c", START, *hidden], cwd=ROOT, capture_output=True, text=True)
    assert "datasets" in hidden and ran.returncode == 0, ran.stderr
