"""For responses, messages and decisions, a good body that has each kind of object which the route reads."""

_SCHEMA = {"type": "object", "properties": {"a": {"type": "null"}}}
_FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": _SCHEMA}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_json", "data": {"a": [1]}}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": null}'},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
]
_MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": None}},
                {"type": "thinking", "thinking": "", "signature": "opserve:YQ=="},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a", "is_error": True}]},
    ],
    "tools": [{"name": "f", "input_schema": _SCHEMA, "input_examples": [{"a": None}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": _SCHEMA}},
    "stop_sequences": ["never"],
    "metadata": {"user_id": "a"},
    "max_tokens": 1,
}
DIALECT_BODIES = {
    "/v1/responses": {
        "instructions": "a",
        "input": _ITEMS,
        "tools": [{"type": "namespace", "name": "n", "tools": [_FUNCTION]}, _FUNCTION],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": _SCHEMA}},
        "reasoning": {"effort": "low", "context": "current_turn"},
        "metadata": {"user_id": "a"},
        "top_logprobs": 1,
        "max_output_tokens": 1,
    },
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/decisions": {
        "input": _ITEMS,
        "questions": [
            {"type": "choice", "instructions": "a", "choices": [{"value": "a", "description": "d"}, {"value": True}]},
            {"type": "score", "instructions": "a", "levels": [{"label": "a"}, {"label": "b"}]},
            {"type": "predicate", "name": "n", "instructions": [{"type": "input_text", "text": "a"}]},
        ],
    },
}
