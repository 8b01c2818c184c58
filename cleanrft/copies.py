"""`cleanrft copy`: a recipe in a folder of its own, with its presets and all shared code."""

import json
import shutil
import sys
from pathlib import Path

from cleanrft.installed import TREE, version

RECORD = "cleanrft.json"  # says which version a folder was copied from
SHARED_CODE = ("tasks", "runtime", "utils")


def files_of(recipe: str) -> list[Path]:
    files = [TREE / f"{recipe}.py"]
    for package in SHARED_CODE:
        files += (TREE / package).rglob("*.py")
    for presets in ("accelerate", "chat_templates", recipe):
        files += (TREE / "configs" / presets).iterdir()
    return files


def copy(recipe: str, folder: Path) -> None:
    """Into an empty folder, or beside another recipe of the same version. No file is overwritten."""
    try:
        _check_folder(recipe, folder)
        for source in files_of(recipe):
            target = folder / source.relative_to(TREE)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                shutil.copyfile(source, target)
        (folder / RECORD).write_text(json.dumps(version(), indent=1) + "\n")
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot copy to {folder}: {error}")
    print(f"Copied to {folder}. In that folder, these start from the usual settings and list the flags:")
    print(f"  accelerate launch {recipe}.py --config configs/{recipe}/standard.yaml")
    print(f"  accelerate launch {recipe}.py --help")


def _check_folder(recipe: str, folder: Path) -> None:
    if (folder / RECORD).is_file():
        if json.loads((folder / RECORD).read_bytes()) != version():
            sys.exit(
                f"error: {folder} was copied from another version, whose shared code may not fit {recipe}.py. "
                f"It still runs as it is. Copy into a new folder with `cleanrft copy {recipe} NEW_FOLDER` and move "
                f"your edits there, as CHANGELOG.md explains; or install the version that {folder / RECORD} names."
            )
        if (folder / f"{recipe}.py").exists():
            sys.exit(f"error: {folder} already holds {recipe}.py")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"error: {folder} exists and is not an empty folder or a copy of another recipe")
