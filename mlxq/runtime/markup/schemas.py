"""What a JSON schema says of a value."""

from collections.abc import Iterator, Mapping
from typing import Any

from mlxq import limits

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_COMBINERS = ("anyOf", "oneOf", "allOf")


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Give `schema`, and each one that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(0), Mapping) or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        waiting += [part for key in _COMBINERS for part in _listed(each.get(key))]
        if isinstance(reference := each.get("$ref"), str):
            waiting.append(_referred(reference, root))


def types_of(schema: Any, root: Schema) -> set[str]:
    """Return the JSON types that `schema` names. None at all means any."""
    types = set(map(type_name, choices_of(schema, root)))
    for each in branches(schema, root):
        types |= {name for name in _listed(each.get("type")) if isinstance(name, str)}
        types |= {"null"} if each.get("nullable") is True else set()
    return types


def choices_of(schema: Any, root: Schema) -> list[Any]:
    """Return the values that `schema` lists."""
    listing = branches(schema, root)
    return [
        v
        for each in listing
        for v in ([each["const"]] if "const" in each else _listed(each.get("enum")))
    ]


def properties_of(schema: Any, root: Schema) -> dict[str, Any]:
    found = (each.get("properties") for each in branches(schema, root))
    return {
        k: v
        for properties in found
        if isinstance(properties, Mapping)
        for k, v in properties.items()
    }


def items_of(schema: Any, root: Schema) -> Any:
    return next((each["items"] for each in branches(schema, root) if "items" in each), None)


def count_parts(schema: Any) -> int:
    """Return how many objects `schema` has, or its longest list of properties if that is more."""
    named = ("properties", "required", "prefixItems", *_COMBINERS)
    listings = [node.get(key) for node in _nodes(schema) for key in named]
    longest = max((len(each) for each in listings if isinstance(each, Mapping | list)), default=0)
    return max(sum(1 for _ in _nodes(schema)), longest)


def closed(schema: Schema) -> Schema:
    """Return `schema` with no keys allowed beyond those that it lists, unless it speaks of others.

    What fits the result fits `schema`, and a model cannot go on inventing keys.
    """
    if any(map(_is_combined, _nodes(schema))):
        return schema  # closing one half of a combination would shut out the other's keys
    return _closed(schema)  # type: ignore[no-any-return]


def _closed(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return [*map(_closed, schema)]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key in {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"} & result.keys():
        result[key] = _closed(result[key])
    for key in ("properties", "$defs", "definitions"):
        if isinstance(named := result.get(key), Mapping):
            result[key] = {name: _closed(each) for name, each in named.items()}
    listed = result.get("properties")
    names = [*listed] if isinstance(listed, Mapping) else []
    is_complete = names and all(name in names for name in _listed(result.get("required")))
    if is_complete and not {"patternProperties", "minProperties"} & result.keys():
        result.setdefault("additionalProperties", False)
    return result


def _is_combined(node: Schema) -> bool:
    refers = any(key in node for key in ("$ref", *_COMBINERS))
    return len(_listed(node.get("allOf"))) > 1 or (
        refers and ("properties" in node or "required" in node)
    )


def _nodes(value: Any, depth: int = 0) -> Iterator[Schema]:
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, Mapping | list) and depth < limits.JSON_DEPTH:
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _nodes(child, depth + 1)


def _referred(reference: str, root: Schema) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target if reference.startswith("#") else None


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
