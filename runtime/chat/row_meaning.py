"""Columns and keys that change what a row means. Each is honoured, or its row is skipped."""

from typing import Any

from utils.data import UnusableRow

MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss", "train", "training", "loss_mask", "step_loss_mask")


def is_empty(value: Any) -> bool:
    return value is None or value == [] or value in ("", "[]")


def _as_number(value: Any) -> float | None:
    """Of a number or a boolean, also as a table spells it."""
    text = str(value).strip().lower()
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None


def is_trained(fields: dict[str, Any], what: str) -> bool:
    """False where a weight or a flag says so. The loss has no weights between 0 and 1."""
    for name in WEIGHTS:
        if name in fields and not is_empty(fields[name]):
            weight = _as_number(fields[name])
            if weight == 0:
                return False
            if weight != 1:
                raise UnusableRow(f"{what} has a {name!r} other than 0 or 1")
    return True


def check_text_only(row: dict[str, Any]) -> None:
    for name in MEDIA:
        if name in row and not is_empty(row[name]):
            raise UnusableRow(f"it has {name!r}, and only text can be trained")


def check_task(row: dict[str, Any]) -> None:
    check_text_only(row)
    if "history" in row and not is_empty(row["history"]):
        raise UnusableRow("it has a 'history', which the task does not read")


def check_demonstration(row: dict[str, Any], picked_column: bool = False) -> None:
    """For a conversation that is to be imitated."""
    check_text_only(row)
    if not is_trained(row, "the row"):
        raise UnusableRow("it is marked as not to be trained")
    if "label" in row and _as_number(row["label"]) in (0, -1):
        raise UnusableRow("its 'label' marks the reply as bad")
    if "rejected" in row and not picked_column and not is_empty(row["rejected"]):
        holds_the_chosen = "messages" in row and row["messages"] == row.get("chosen")
        if not holds_the_chosen:
            raise UnusableRow("a preference pair: name the column to train with --conversation-column")
