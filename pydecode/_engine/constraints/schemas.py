"""A JSON Schema as llguidance follows it exactly. What it would ignore is refused."""

import json
from collections.abc import Iterator
from typing import Any

from pydecode._engine.constraints.patterns import check_pattern
from pydecode._engine.constraints.schema_numbers import Reading, make_numbers_exact
from pydecode._engine.constraints.schema_references import CONSTRAINTS, Schema, SchemaGraph
from pydecode._inputs.limits import MAX_KEY_PATTERNS, MAX_KEYS, MAX_OPTIONAL_COUNTED
from pydecode._inputs.scalars import show

_ANNOTATIONS = {"title", "description", "default", "examples", "definitions", "x-guidance"}
# The keywords that came after each draft. Under that draft, llguidance passes over them.
_AFTER_2019 = {"prefixItems", "$dynamicRef"}
_AFTER_7 = _AFTER_2019 | {"$recursiveRef", "dependentRequired", "dependentSchemas"}
_AFTER_7 |= {"minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"}
_AFTER_6 = _AFTER_7 | {"if", "then", "else"}
_AFTER_4 = _AFTER_6 | {"contains", "propertyNames"}
_TOO_NEW = {
    "2019-09": _AFTER_2019,
    "draft-07": _AFTER_7,
    "draft-06": _AFTER_6,
    "draft-04": _AFTER_4,
}
_OBSOLETE = {"$recursiveRef", "dependencies", "divisibleBy", "disallow", "extends"}
_KEYWORDS = CONSTRAINTS | _AFTER_4 | _OBSOLETE | {"not", "uniqueItems"}
_BY_LETTERS = {keyword.lower(): keyword for keyword in _KEYWORDS}


def exact_schema(given: Schema, reading: Reading) -> tuple[Schema, list[str]]:
    """Return the schema to give to llguidance, and the JSON of the strings that it fixes."""
    root: Schema = json.loads(json.dumps(given))
    if root and not any(key in _KEYWORDS or key in _ANNOTATIONS or "$" in key for key in root):
        _check_spelling(root)
        raise ValueError(
            f"none of {show(list(root))} is a keyword of JSON Schema, so any JSON would fit. Give "
            'an object\'s fields as {"type": "object", "properties": {...}}.'
        )
    graph = SchemaGraph(root)
    for schema in graph.subschemas:
        _check_spelling(schema)
        _check_ignored(schema, draft=str(schema.get("$schema", root.get("$schema"))))
        _check_property_counts(schema)
        _choose_by_tag(schema, graph)
    constants = list(_constants(graph.subschemas))
    _check_keys_and_patterns(graph.subschemas, constants)
    texts = (constant for constant in constants if isinstance(constant, str))
    strings = [json.dumps(text, ensure_ascii=False) for text in texts]
    make_numbers_exact(graph.subschemas, reading)
    graph.make_references_absolute()
    return root, strings


def _names(schema: Schema, keyword: str) -> set[str]:
    """Return the keys or items under a keyword. One of the wrong type is llguidance's to refuse."""
    value = schema.get(keyword)
    return set(map(str, value)) if isinstance(value, dict | list) else set()


def _check_spelling(schema: Schema) -> None:
    for key in schema.keys() - _KEYWORDS:
        if meant := _BY_LETTERS.get(key.lower().replace("_", "").replace("-", "")):
            raise ValueError(f"{key!r} is no keyword, and would be ignored. Write {meant!r}.")


def _check_ignored(schema: Schema, draft: str) -> None:
    for keyword in schema.keys() & _OBSOLETE:
        raise ValueError(f"llguidance does not follow {keyword}. Leave it out.")
    for name, keywords in _TOO_NEW.items():
        for keyword in schema.keys() & keywords if name in draft else ():
            raise ValueError(f"{name} has no {keyword}, which would be ignored. Leave out $schema.")
    if "draft-04" in draft and schema.keys() & CONSTRAINTS == {"const"}:
        raise ValueError("draft-04 has no const, which would be ignored. Leave out $schema.")
    is_tuple = isinstance(schema.get("items"), list)
    if "prefixItems" in schema and (is_tuple or "additionalItems" in schema):
        raise ValueError(
            "prefixItems would be ignored beside additionalItems or a list of items. Give the "
            "schema of the remaining items as items."
        )
    if is_tuple and "additionalItems" in schema:  # llguidance reads them only side by side
        for keyword in ("items", "additionalItems"):
            schema[keyword] = schema.pop(keyword)


def _check_property_counts(schema: Schema) -> None:
    required, least = _names(schema, "required"), schema.get("minProperties")
    if isinstance(least, int) and least > len(required) + 1:
        raise ValueError(
            f"minProperties {least} cannot be kept, as llguidance counts a key again when it is "
            "repeated. List the keys in required, or use an array with minItems."
        )
    optional = _names(schema, "properties") - required
    if (least or "maxProperties" in schema) and len(optional) > MAX_OPTIONAL_COUNTED:
        raise ValueError(
            f"minProperties and maxProperties can count at most {MAX_OPTIONAL_COUNTED} optional "
            "properties. Leave them out."
        )


def _choose_by_tag(schema: Schema, graph: SchemaGraph) -> None:
    """Turn the oneOf of a discriminated union, as pydantic writes it, into an equal anyOf."""
    discriminator, branches = schema.get("discriminator"), schema.get("oneOf")
    if not (isinstance(discriminator, dict) and isinstance(branches, list)) or "anyOf" in schema:
        return
    if not all(isinstance(branch, dict) and "$ref" in branch for branch in branches):
        return  # llguidance sees for itself whether these exclude each other
    tag, targets = str(discriminator.get("propertyName")), list(map(graph.target, branches))
    tags = [_tags(target, tag) for target in targets]
    if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
        schema["anyOf"] = schema.pop("oneOf")
        for target in targets:  # a tag with a default is not required, yet the union needs it
            if tag not in _names(target, "required"):
                target["required"] = [*sorted(_names(target, "required")), tag]


def _tags(schema: Any, tag: str) -> set[str]:
    """Return the strings that an object allows for its tag, if it allows nothing else."""
    properties = isinstance(schema, dict) and schema.get("properties")
    field = properties.get(tag) if isinstance(properties, dict) else None
    if not isinstance(field, dict) or schema.get("type") != "object":
        return set()
    values = [field["const"]] if "const" in field else field.get("enum")
    is_text = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return set(values or ()) if is_text else set()


def _check_keys_and_patterns(subschemas: list[Schema], constants: list[Any]) -> None:
    """Count over the whole schema, as allOf can gather them in one object."""
    keys = {key for constant in constants if isinstance(constant, dict) for key in constant}
    key_patterns: set[str] = set()
    for schema in subschemas:
        keys |= _names(schema, "properties") | _names(schema, "required")
        key_patterns |= _names(schema, "patternProperties")
    if len(keys) > MAX_KEYS:
        raise ValueError(f"a schema can name at most {MAX_KEYS} different properties. Use fewer.")
    if len(key_patterns) > MAX_KEY_PATTERNS:
        raise ValueError(
            f"a schema can have at most {MAX_KEY_PATTERNS} patternProperties. Join them with |."
        )
    for pattern in key_patterns | {str(schema.get("pattern", "")) for schema in subschemas}:
        check_pattern(pattern)


def _constants(subschemas: list[Schema]) -> Iterator[Any]:
    """Yield the values in each const and enum, at any depth."""
    waiting = [schema[key] for schema in subschemas for key in ("const", "enum") if key in schema]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
