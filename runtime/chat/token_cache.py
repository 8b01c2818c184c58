"""Conversations tokenised once, into Arrow files that `datasets` maps into memory."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime.chat.conversations import COLUMNS, row_digests, row_examples
from runtime.chat.masking import Example
from runtime.chat.template import Chat
from utils.config import ROOT
from utils.data import DataRow, UnusableRow, usable_rows
from utils.errors import RunError
from utils.formats import Located
from utils.job import printable, progress, say
from utils.seeds import derive_seed
from utils.sources import Source


def load_examples(
    chat: Chat, source: Source, max_length: int, column: str | None, system_prompt: str | None
) -> tuple[Any, str]:
    """The tokenised data set, and the digest of its source."""
    digest = source.digest()
    rows = source.rows([column] if column else COLUMNS)
    identity = (digest, source.dialect)
    return tokenised(chat, rows, source.name, identity, max_length, column, system_prompt, source.remarks), digest


def tokenised(
    chat: Chat,
    rows: Iterable[Located],
    name: str,
    identity: object,
    max_length: int,
    column: str | None,
    system_prompt: str | None,
    remarks: Sequence[str] = (),
) -> Any:
    """A `datasets.Dataset` of sequences, with their `tokens` and which are `trained`.

    Each has the number of its `row` among the usable ones, that row's `position` among the `source_size` rows that
    were read, and its `digests`.
    Repeats of a row share a `key`, and so do the episodes of one `problem`.
    `identity` stands for the rows in the cache's key.
    """
    import datasets
    from datasets import List, Value

    options = (max_length, column, system_prompt)
    fingerprint = f"{derive_seed(identity, name, options, _what_decides_tokens(chat)):x}"
    cache = Path(datasets.config.HF_DATASETS_CACHE) / "cleanrft"
    account_path = cache / f"{fingerprint}.json"  # kept, so that a later run knows of the skipped rows too
    columns = {"tokens": List(Value("int32")), "trained": List(Value("bool"))}
    numbers = dict.fromkeys(["row", "position", "key", "problem"], Value("int64"))
    features = datasets.Features(columns | numbers | {"digests": List(Value("int64"))})
    positions = itertools.count()

    def convert(row: DataRow) -> tuple[list[Example], dict[str, Any]]:
        position = next(positions)
        examples = _examples(chat, row, *options)
        key = hash(tuple(examples[-1][0][:max_length]))  # that of integers is the same in every process
        digests = row_digests(row, column)
        problem = digests[0] if "prompt_messages" in row else key
        return examples, {"position": position, "key": key, "problem": problem, "digests": digests}

    def generate() -> Iterator[dict[str, Any]]:
        report: list[str] = []
        by_row = usable_rows(rows, convert, name, remarks, report.append)
        usable = cut_rows = 0
        for examples, of_the_row in progress(by_row, "rows"):
            for tokens, trained in examples:
                yield {"tokens": tokens[:max_length], "trained": trained[:max_length], "row": usable} | of_the_row
            usable += 1
            cut_rows += any(len(tokens) > max_length for tokens, _ in examples)
        if cut_rows:
            report.append(f"  cut {cut_rows} at --max-model-len {max_length}")
        if cut_rows > usable / 2:
            report.append("warning: most rows were cut, and teach no end of a reply: raise --max-model-len")
        account_path.write_text(json.dumps({"report": printable("\n".join(report)), "rows": next(positions)}))

    datasets.disable_progress_bars()
    try:  # under a lock: one rank tokenises, and the others find it done
        examples = datasets.Dataset.from_generator(generate, features, str(cache), fingerprint=fingerprint)
        account = json.loads(account_path.read_text())
    except (OSError, datasets.exceptions.DatasetGenerationError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError):
            raise RunError(f"the token cache cannot be written (HF_DATASETS_CACHE moves it): {cause}") from error
        raise cause from None
    say(account["report"])
    return examples.add_column("source_size", np.full(len(examples), account["rows"]), new_fingerprint=fingerprint)


def _what_decides_tokens(chat: Chat) -> tuple[Any, ...]:
    """Besides the data and the flags. The code is part of it, so an edit tokenises again."""
    code = [path.read_bytes() for folder in ("utils", "runtime/chat") for path in sorted(ROOT.glob(f"{folder}/*.py"))]
    tokenizer = chat.tokenizer
    vocabulary = (tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, chat.embedded, chat.stop_ids)
    template = (tokenizer.chat_template, chat.template_kwargs, chat.around_call)
    return code, vocabulary, template, chat.keeps_special_tokens


def _examples(
    chat: Chat, row: DataRow, max_length: int, column: str | None, system_prompt: str | None
) -> list[Example]:
    examples = row_examples(chat, row, column, system_prompt)
    kept = [(tokens, trained) for tokens, trained in examples if any(trained[:max_length])]
    if not kept:
        raise UnusableRow(f"no reply begins within --max-model-len {max_length}")
    if len(kept) < len(examples):
        row.notes.add(f"a reply begins past --max-model-len {max_length}, and is not trained")
    return kept


def with_replies(examples: Any, indices: Iterable[int]) -> Iterator[tuple[list[int], list[range]]]:
    """The tokens of each example, and the positions of each reply among them."""
    batch = examples[[int(index) for index in indices]]
    for tokens, in_reply in zip(batch["tokens"], batch["trained"], strict=True):
        # The mask changes where a reply starts and where it ends. The padding gives each reply both.
        changes = np.flatnonzero(np.diff([False, *in_reply, False]))
        starts = changes[0::2]
        ends = changes[1::2]
        yield tokens, [range(start, end) for start, end in zip(starts, ends, strict=True)]
