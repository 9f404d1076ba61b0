"""Fields that chat completions and the Responses API have in nearly one form."""

from collections.abc import Mapping
from typing import Any

from mlxq.errors import MlxqError
from mlxq.server.request import ToolChoice


def read_tool_choice(given: Any, allows_parallel: bool) -> ToolChoice:
    match given:
        case "auto" | "none" | "required":
            return ToolChoice(given, is_single=not allows_parallel)
        case {"type": "allowed_tools"}:
            match given.get("allowed_tools", given):
                case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                    return ToolChoice(mode, [*map(_name, tools)], not allows_parallel)
    return ToolChoice("required", [_name(given)], is_single=True)


def _name(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            return name
    raise MlxqError(f"tool_choice must be auto, none, required or a function, not {tool!r:.80}.")


def read_format(given: Any) -> Mapping[str, Any] | None:
    """Return the JSON schema that an answer is held to, if any."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema" | "json_object",
            "schema": dict(schema),
        }:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise MlxqError(
        f"The response format must be text, json_object, or json_schema with a schema, not "
        f"{given!r:.80}."
    )
