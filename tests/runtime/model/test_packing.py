from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.model.logprobs import FLEX_BLOCK, block_mask, dense_mask
from runtime.model.packing import build_tree, pack
from utils import job
from utils.episodes import Row
from utils.seeds import shuffled_index

sequences = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12)


@given(sequences)
def test_a_tree_holds_each_prefix_once_and_a_token_sees_only_its_own_prefix(rows):
    rows.sort()
    tokens, depth, end, paths = build_tree(rows)
    assert len(tokens) == len({tuple(row[: i + 1]) for row in rows for i in range(len(row))})
    mask = dense_mask(torch.tensor(end))
    for row, path in zip(rows, paths, strict=True):
        assert [tokens[node] for node in path] == row
        for position, node in enumerate(path):
            assert depth[node] == position
            assert mask[node].nonzero()[:, 0].tolist() == path[: position + 1]


@given(sequences, st.integers(1, 30), st.integers(1, 4), st.booleans(), st.integers(0, 10))
def test_every_trained_token_is_packed_once_with_its_context(rows, budget, ranks, share, tree_limit):
    rows = [
        Row(row, list(range(1, len(row))), {"id": [100.0 * i + p for p in range(1, len(row))]})
        for i, row in enumerate(rows)
    ]
    seen, passes = [], set()
    for rank in range(ranks):
        with mock.patch.multiple(job, RANK=rank, WORLD_SIZE=ranks):
            batches = pack(rows, budget, tree_limit, share)
        passes.add(len(batches))
        for tree, values in batches:
            is_chain = bool((tree.end == len(tree.end)).all())
            assert is_chain or (len(tree.tokens) <= budget and tree.depth.max() < tree_limit)
            for source, target, name in zip(tree.sources, tree.targets, values["id"].int().tolist(), strict=True):
                context = tree.tokens[dense_mask(tree.end)[source]].tolist()
                assert [*context, target] == rows[name // 100].tokens[: name % 100 + 1]
                seen.append(name)
    assert len(passes) == 1
    assert sorted(seen) == sorted(name for row in rows for name in row.values["id"])


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(1, 300)), min_size=1, max_size=3), min_size=1, max_size=4
    )
)
def test_the_block_mask_lists_exactly_the_dense_masks_blocks(runs):
    _, _, end, _ = build_tree(sorted([token for token, count in row for _ in range(count)] for row in runs))
    end = torch.tensor(end + list(range(len(end) + 1, len(end) + 1 + -len(end) % FLEX_BLOCK)))
    count = len(end) // FLEX_BLOCK
    blocks = dense_mask(end).view(count, FLEX_BLOCK, count, FLEX_BLOCK).transpose(1, 2).flatten(2)
    mask = block_mask(end)
    for query in range(count):
        full = mask.full_kv_indices[0, 0, query, : mask.full_kv_num_blocks[0, 0, query]]
        partial = mask.kv_indices[0, 0, query, : mask.kv_num_blocks[0, 0, query]]
        assert full.tolist() == blocks[query].all(-1).nonzero()[:, 0].tolist()
        assert partial.tolist() == (blocks[query].any(-1) & ~blocks[query].all(-1)).nonzero()[:, 0].tolist()


@given(st.integers(10, 40), st.integers(0, 5))
def test_each_epoch_is_a_fresh_permutation(size, seed):
    first, second = ([shuffled_index(epoch * size + i, size, seed) for i in range(size)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    assert first != second
