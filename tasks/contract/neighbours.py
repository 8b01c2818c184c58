"""The files beside a task file that it imports."""

import ast
import importlib.util
from pathlib import Path

from utils.config import ROOT


def _imported_names(file: Path) -> set[str]:
    """Anywhere in the file, so also those that a function imports later."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # importing it will say so
        return set()
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level}
    return {name.partition(".")[0] for name in names}


def _neighbour(folder: Path, name: str) -> list[Path]:
    """The files of a module or a package in the folder."""
    module = folder / f"{name}.py"
    return [module] if module.is_file() else sorted((folder / name).rglob("*.py"))


def _is_hidden(folder: Path, name: str) -> bool:
    """The task's folder comes last on the import path."""
    spec = importlib.util.find_spec(name)
    places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    own_places = [(folder / name).resolve(), (folder / f"{name}.py").resolve()]
    return not any(place and Path(place).resolve() in own_places for place in places)


def own_files(path: Path) -> list[Path]:
    """The task file, and all of the user's that it imports from its folder."""
    folder, files = path.parent, [path]
    for file in files:  # the list grows as it is walked
        for name in sorted(_imported_names(file)):
            neighbour = _neighbour(folder, name)
            is_ours = (folder / name).resolve() in (ROOT / "tasks", ROOT / "runtime", ROOT / "utils")
            if neighbour and not is_ours and not _is_hidden(folder, name):
                files += [one for one in neighbour if one not in files]
    return files


def hidden_neighbours(path: Path) -> list[str]:
    """A message for each neighbour that the task imports, and whose name belongs to another module."""
    names = sorted({name for file in own_files(path) for name in _imported_names(file)})
    hidden = [name for name in names if _neighbour(path.parent, name) and _is_hidden(path.parent, name)]
    return [
        f"the `{name}` in {path.parent} cannot be imported, since cleanrft or a library has that name: rename it"
        for name in hidden
    ]
