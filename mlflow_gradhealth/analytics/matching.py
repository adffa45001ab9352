"""Pairs the parameters of two models whose layers may have been renamed, wrapped, added or removed."""

import re
from difflib import SequenceMatcher
from itertools import takewhile

import pandas as pd

_PART = re.compile(r"[./]")


def match(ours: pd.DataFrame, theirs: pd.DataFrame) -> dict[str, str]:
    """From our parameter names to theirs. Both frames are `History.weights`."""
    mine, other = _bare(ours), _bare(theirs)
    by_name = {
        name: other[bare]
        for bare, name in mine.items()
        if bare in other and ours.at[name, "shape"] == theirs.at[other[bare], "shape"]
    }
    if len(by_name) == min(len(ours), len(theirs)):
        return by_name
    # Numbered names shift when a layer is inserted, so go by the order of shapes.
    ours, theirs = ours.sort_values("position"), theirs.sort_values("position")
    pairs = {
        ours.index[block.a + offset]: theirs.index[block.b + offset]
        for block in SequenceMatcher(None, _tokens(ours), _tokens(theirs), autojunk=False).get_matching_blocks()
        for offset in range(block.size)
    }
    taken = set(pairs.values())
    return pairs | {name: twin for name, twin in by_name.items() if name not in pairs and twin not in taken}


def _bare(weights: pd.DataFrame) -> dict[str, str]:
    """Names without the prefix that all share, as that of a wrapper."""
    parts = {name: _PART.split(name) for name in weights.index}
    shared = len(
        list(takewhile(lambda level: len(set(level)) == 1, zip(*(p[:-1] for p in parts.values()), strict=False)))
    )
    return {".".join(path[shared:]): name for name, path in parts.items()}


def _tokens(weights: pd.DataFrame) -> list[tuple[str, str]]:
    return [(shape, _PART.split(name)[-1].rstrip("0123456789_:")) for name, shape in weights["shape"].items()]
