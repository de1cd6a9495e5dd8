import collections
import json
import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from acktr.config.keywords import read_keywords, same_types, to_plain
from acktr.errors import InputError

KEYS = st.none() | st.booleans() | st.integers(-9, 9) | st.floats(allow_nan=False) | st.text("a_'\"é", max_size=3)
VALUES = st.recursive(
    KEYS | st.binary(max_size=2) | st.sets(KEYS) | st.sampled_from([np.int8(3), np.float64(0.1), Path("a/b")]),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | st.just("__type__"), inner),
    max_leaves=6,
)


@settings(max_examples=100)
@given(VALUES)
def test_values_come_back_from_json_and_toml_with_their_types(value):
    plain = to_plain({"x": value})
    for stored in (json.loads(json.dumps(plain, allow_nan=False)), tomllib.loads(tomli_w.dumps(plain))):
        read = read_keywords("env_kwargs", stored)["x"]
        assert read == value
        assert same_types(read, value)


def test_an_array_comes_back():
    read = read_keywords("env_kwargs", json.loads(json.dumps(to_plain({"x": np.float32([[1, np.inf]])}))))["x"]
    np.testing.assert_array_equal(read, np.float32([[1, np.inf]]), strict=True)


@pytest.mark.parametrize(
    ("text", "value"),
    [("FALSE", False), ("NULL", None), ("(TRUE, none)", (True, None)), ("-Inf", -math.inf), ("4x4", "4x4")],
)
def test_typed_values(text, value):
    assert repr(read_keywords("env_kwargs", f"x={text}")) == repr({"x": value})


def test_what_cannot_be_saved_as_it_is_is_refused():
    with pytest.raises(InputError, match=r"goal=Point\(x=1\) cannot be saved with its types"):
        read_keywords("env_kwargs", {"goal": collections.namedtuple("Point", "x")(1)})
    with pytest.raises(InputError, match="a function is not"):
        read_keywords("env_kwargs", {"reward": lambda: 0})
