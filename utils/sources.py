"""What a `--dataset` names: a file, a folder of files, a folder that `datasets` saved, or a Hub id."""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub

from utils.errors import RunError, require
from utils.files import open_bytes, suffix
from utils.formats import SUFFIXES, Dialect, Located, column_key, file_rows, own_fields

SPLIT_NAMES = re.compile(
    r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing|uation)?(?:sets?|data|s)?(?![a-z])"
)
SAME_SPLIT = {"valid": "validation", "val": "validation"}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


def _require_none_lost(row: dict[str, Any], lowered: dict[str, Any], place: str, columns: Collection[str]) -> None:
    for name, value in zip(map(column_key, row), row.values(), strict=True):
        is_ambiguous = value != lowered[name] and (name in columns or not columns)
        require(not is_ambiguous, f"{place}: the column {name!r} is named twice, in different letter case")


@dataclass
class Source:
    name: str
    split: str = "train"
    subset: str | None = None
    revision: str | None = None
    dialect: Dialect = field(default_factory=Dialect)
    remarks: list[str] = field(default_factory=list)  # what reading it has shown, for the user

    def rows(self, columns: Collection[str] = (), unnamed: Sequence[str] = ()) -> Iterator[Located]:
        """Each row after its place, with its column names in lower case.

        `columns` are names that a table's header may hold: they tell it from a title. `unnamed` are the columns of a
        table that has no header.
        """
        for place, row in self._written_rows(columns, unnamed):
            if isinstance(row, dict):
                lowered = {column_key(name): value for name, value in row.items()}
                if len(lowered) < len(row) and not self.dialect.last_column_wins:
                    _require_none_lost(row, lowered, place, columns)
                row = lowered
            yield place, row

    def _written_rows(self, columns: Collection[str], unnamed: Sequence[str]) -> Iterator[Located]:
        files = self.files()
        if files is None:
            for number, row in enumerate(self.load_dataset(), 1):
                yield f"row {number}", own_fields(row, self._remark)
            return
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            left_out = set(visible_files(folder)) - set(files)
            for verb, chosen in (("read", files), ("left out", sorted(left_out))):
                if chosen:
                    self._remark(f"{verb}: {', '.join(str(file.relative_to(folder)) for file in chosen)}")
        for path in files:
            yield from file_rows(path, columns, unnamed, self.dialect, self._remark)

    def _remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def files(self) -> list[Path] | None:
        return local_files(self.name, self.split, self.subset)

    def load_dataset(self) -> Any:
        import datasets

        path = Path(self.name).expanduser()
        try:
            if path.is_dir():
                saved = datasets.load_from_disk(path)
                return saved[self.split] if isinstance(saved, dict) else saved
            dataset = datasets.load_dataset(self.name, self.subset, split=self.split, revision=self.revision)
        except Exception as error:  # datasets raises a dozen unrelated types for a wrong name, split or login
            problem = f"{self.name} is no local file, and split {self.split!r} did not load as a data set"
            raise RunError(f"{problem}: {error}") from error
        if self.revision:
            self._require_revision(dataset)
        return dataset

    def _require_revision(self, dataset: Any) -> None:
        """With the Hub out of reach, `datasets` gives the revision that it cached last, whichever was asked for."""
        problem = f"the Hub is out of reach, and the cached copy of {self.name} is not of revision {self.revision}"
        try:
            commit = huggingface_hub.resolve_revision(self.name, repo_type="dataset", revision=self.revision).resolved
        except Exception as error:
            raise RunError(f"{problem}: {error}") from error
        require(all(commit in file["filename"] for file in dataset.cache_files), problem)

    def digest(self) -> str:
        """Follows the content: it changes if a file is edited, and not if it is moved."""
        files = self.files()
        digest = hashlib.sha256()
        if files is None:  # the fingerprint that `datasets` gives follows each commit, to a README too
            for table in self.load_dataset().with_format("arrow").iter(1000):
                for batch in table.combine_chunks().to_batches():
                    digest.update(repr(batch.column_names).encode())
                    digest.update(batch.serialize())
        for path in files or []:
            with open_bytes(path) as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
        return digest.hexdigest()


def local_files(source: str, split: str, subset: str | None = None) -> list[Path] | None:
    """The files behind `source`, or None where `datasets` reads it: a Hub id or a folder that it saved."""
    path = Path(source).expanduser()
    if not path.exists():
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and suffix(path) not in SUFFIXES
        require(is_hub_id, f"{source}: no such file or folder")
        return None
    if not path.is_dir():
        require(suffix(path) not in WORKBOOKS, f"{source} is a workbook; save it as CSV")
        require(suffix(path) in (*SUFFIXES, ".txt", ""), f"{source}: expected one of {', '.join(SUFFIXES)}, .txt")
        return [path]
    if _saved_by_datasets(path):
        return None

    files = [file for file in visible_files(path) if suffix(file) in SUFFIXES]
    require(files, f"{source}: the folder holds no {', '.join(SUFFIXES)} file")
    if subset:
        files = _of_subset(path, files, subset)
    splits = {file: _splits_named(file.relative_to(path)) for file in files}
    if not any(splits.values()):
        return files
    # The files are named by split, and test rows must never mix into training.
    wanted = _splits_named(Path(split))
    as_word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
    chosen = []
    for file in files:
        has_the_name = SPLIT_NAMES.fullmatch(split.lower()) or as_word.search(file.relative_to(path).as_posix().lower())
        if has_the_name and (splits[file] == wanted or not wanted):
            chosen.append(file)
    require(
        chosen, f"{source}: the files are named by split, and none is named {split!r} (--dataset-split, --eval-split)"
    )
    return chosen


def visible_files(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]


def _of_subset(folder: Path, files: list[Path], subset: str) -> list[Path]:
    """Those in a subfolder of that name. The flag may be meant for another source, if this one has a single folder."""
    own = [file for file in files if subset in file.relative_to(folder).parts[:-1]]
    subfolders = {file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    subsets = sorted(name for name in subfolders if not _splits_named(Path(name)))
    require(own or len(subsets) < 2, f"{folder} has no subset {subset!r}, only {', '.join(subsets)}")
    return own or files


def _splits_named(path: Path) -> set[str]:
    """The innermost name that holds a split decides, so `train_test_split/test.jsonl` is for testing."""
    for part in reversed(path.parts):
        if names := SPLIT_NAMES.findall(re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower()):
            return {SAME_SPLIT.get(name, name) for name in names}
    return set()


def _saved_by_datasets(folder: Path) -> bool:
    if (folder / "dataset_dict.json").exists():
        return True
    return (folder / "dataset_info.json").exists() and any(folder.glob("*.arrow"))
