"""A value of the wrong shape gets a message with the file, the field, the value and what was expected."""

import math
from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct

from firewing.base.errors import CheckpointError
from firewing.base.files import Count, Finite, as_shape


class Part(Struct, forbid_unknown_fields=True):
    size: Count
    scores: Annotated[list[Finite], Meta(max_length=2)] = []
    note: str | None = None
    mode: Literal["exact"] = "exact"


class Whole(Struct):
    parts: list[Part] = []
    sizes: dict[str, int] = {}


def part(**changes):
    return {"parts": [{"size": 1}, {"size": 1} | changes]}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "it is [], but must be an object"),
        ({"parts": [{}]}, "parts[0].size is missing"),
        (part(size=True), "parts[1].size is True, but must be a whole number"),
        (part(size=1.0), "parts[1].size is 1.0, but must be a whole number"),
        (part(size=-1), "parts[1].size is -1, but must be a whole number of at least 0"),
        (part(scores=[0, math.nan]), "parts[1].scores[1] is nan, but must be a finite number"),
        (part(scores=[1, 2, 3]), "parts[1].scores is [1, 2, 3], but must be a list of length at most 2"),
        (part(note=3), "parts[1].note is 3, but must be text or null"),
        (part(mode="\x1b" * 99), "parts[1].mode is '" + r"\x1b" * 29 + "..., which is not allowed"),
        (part(**{"\x1b": 1}), r"'parts[1].\x1b' is not a known field"),
        (part(mode="\ud800"), "a name in it is not valid Unicode"),
        ({"sizes": {"a": "1"}}, "sizes[...] is wrong, but must be a whole number"),
    ],
)
def test_a_fault_is_named(value, message):
    with pytest.raises(CheckpointError) as caught:
        as_shape(value, Whole, "a.json", CheckpointError, "Restore it.")
    assert str(caught.value) == f"a.json: {message}. Restore it."
