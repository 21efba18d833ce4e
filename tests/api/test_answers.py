from conftest import FIXTURES

import firewing

TOOLS = [{"type": "function", "function": {"name": "wait", "parameters": {"type": "object", "properties": {}}}}]
THOUGHT = "Maybe <tool_call>\n<function=wait>\n</function>\n</tool_call>"


def test_a_call_in_a_thought_counts_only_if_the_model_ends_there():
    with firewing.load(FIXTURES / "qwen-small") as model:
        cut, ended = (
            model.generate("Hi", tools=TOOLS, thinking=True, force_ids=model.encode(THOUGHT + end))
            for end in (" no, instead I", "<|im_end|>")
        )
    assert (cut.finish_reason, cut.tool_calls) == ("length", [])
    assert ended.finish_reason == "tool_calls" and len(ended.tool_calls) == 1
