"""What every tool-call markup in the table must do."""

import json

import jsonschema
import numpy as np
import pytest
from conftest import FIXTURES

from firewing.chat.grammar import GrammarConstraint, grammar_for, token_tree
from firewing.chat.splitter import Shape, Splitter
from firewing.chat.template import CALL_MARKUPS, call_markup_of
from firewing.chat.tokenizer import read_tokenizer
from firewing.chat.tools import Tool

STOP = 258
PROPERTIES = {"code": {"enum": ["007", "true"]}, "copies": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


@pytest.mark.parametrize("markup", CALL_MARKUPS, ids=lambda markup: markup.sign)
def test_what_the_grammar_allows_is_read_as_valid_calls(markup):
    assert call_markup_of(f"Write {markup.sign} to call a tool.") is markup
    tokenizer, random = read_tokenizer(FIXTURES / "qwen-small"), np.random.default_rng(0)
    shape = Shape(markup=markup, tools={"post": Tool(SCHEMA, strict=True)})
    constraint = GrammarConstraint(token_tree(tokenizer, 320, {STOP}), grammar_for(shape, True, None, {}))
    for _ in range(5):
        answer, splitter = [], Splitter(shape)
        while (token := int(random.choice(np.flatnonzero(constraint.allowed(answer))))) != STOP:
            answer.append(token)
            assert splitter.add(tokenizer.decode([token])) == ("", "")
        assert splitter.add("", last=True) == ("", "")
        assert splitter.calls.finished == len(splitter.calls.calls) > 0
        for call in splitter.calls.calls:
            assert call["function"]["name"] == "post"
            jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
