"""A JSON Schema as llguidance follows it exactly. What it would ignore is refused."""

import json

from pydecode._engine.constraints.patterns import check_pattern
from pydecode._engine.constraints.schema_numbers import AsRead, make_numbers_exact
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
_TOO_NEW_FOR_DRAFT = {
    "2019-09": _AFTER_2019,
    "draft-07": _AFTER_7,
    "draft-06": _AFTER_6,
    "draft-04": _AFTER_4,
}
_OBSOLETE = {"$recursiveRef", "dependencies", "divisibleBy", "disallow", "extends"}
_KEYWORDS = CONSTRAINTS | _AFTER_4 | _OBSOLETE | {"not", "uniqueItems"}
_KEYWORD_OF_LOWER_CASE = {keyword.lower(): keyword for keyword in _KEYWORDS}


def exact_schema(original: Schema, as_read: AsRead) -> tuple[Schema, list[str]]:
    """Return the schema to give to llguidance, and the JSON of the strings that it fixes."""
    root: Schema = json.loads(json.dumps(original))  # a copy in which no object stands twice
    _check_has_a_keyword(root)
    graph = SchemaGraph(root)
    for schema in graph.subschemas:
        _check_spelling(schema)
        _check_nothing_is_ignored(schema, draft=str(schema.get("$schema", root.get("$schema"))))
        _put_items_side_by_side(schema)
        _check_property_counts(schema)
        _rewrite_discriminated_union(schema, graph)
    constants = _constants(graph.subschemas)
    _check_keys_and_patterns(graph.subschemas, constants)
    make_numbers_exact(graph.subschemas, as_read)
    graph.make_references_absolute()
    strings = [constant for constant in constants if isinstance(constant, str)]
    return root, [json.dumps(string, ensure_ascii=False) for string in strings]


def _names_under(schema: Schema, keyword: str) -> set[str]:
    """Return the keys or items under a keyword. One of the wrong type is llguidance's to refuse."""
    value = schema.get(keyword)
    if not isinstance(value, dict | list):
        return set()
    return {str(name) for name in value}


def _check_has_a_keyword(root: Schema) -> None:
    """Refuse a dict such as ``{"name": "string"}``, which as a schema allows anything."""
    if not root or any(key in _KEYWORDS or key in _ANNOTATIONS or "$" in key for key in root):
        return
    _check_spelling(root)
    raise ValueError(
        f"none of {show(list(root))} is a keyword of JSON Schema, so any JSON would fit. Give "
        'an object\'s fields as {"type": "object", "properties": {...}}.'
    )


def _check_spelling(schema: Schema) -> None:
    """Refuse a key such as ``max_length``, which differs from a keyword only in its style."""
    for key in schema:
        meant = _KEYWORD_OF_LOWER_CASE.get(key.lower().replace("_", "").replace("-", ""))
        if meant is not None and meant != key:
            raise ValueError(f"{key!r} is no keyword, and would be ignored. Write {meant!r}.")


def _check_nothing_is_ignored(schema: Schema, draft: str) -> None:
    obsolete = schema.keys() & _OBSOLETE
    if obsolete:
        raise ValueError(f"llguidance does not follow {min(obsolete)}. Leave it out.")
    for draft_name, later_keywords in _TOO_NEW_FOR_DRAFT.items():
        too_new = schema.keys() & later_keywords
        if too_new and draft_name in draft:
            raise ValueError(
                f"{draft_name} has no {min(too_new)}, which would be ignored. Leave out $schema."
            )
    if "draft-04" in draft and schema.keys() & CONSTRAINTS == {"const"}:
        raise ValueError("draft-04 has no const, which would be ignored. Leave out $schema.")
    has_list_of_items = isinstance(schema.get("items"), list)
    if "prefixItems" in schema and (has_list_of_items or "additionalItems" in schema):
        raise ValueError(
            "prefixItems would be ignored beside additionalItems or a list of items. Give the "
            "schema of the remaining items as items."
        )


def _put_items_side_by_side(schema: Schema) -> None:
    """Move a list of items and its additionalItems together, as only so llguidance reads both."""
    if isinstance(schema.get("items"), list) and "additionalItems" in schema:
        for keyword in ("items", "additionalItems"):
            schema[keyword] = schema.pop(keyword)


def _check_property_counts(schema: Schema) -> None:
    required = _names_under(schema, "required")
    min_properties = schema.get("minProperties")
    if isinstance(min_properties, int) and min_properties > len(required) + 1:
        raise ValueError(
            f"minProperties {min_properties} cannot be kept, as llguidance counts a key again when "
            "it is repeated. List the keys in required, or use an array with minItems."
        )
    optional = _names_under(schema, "properties") - required
    counts_properties = bool(min_properties) or "maxProperties" in schema
    if counts_properties and len(optional) > MAX_OPTIONAL_COUNTED:
        raise ValueError(
            f"minProperties and maxProperties can count at most {MAX_OPTIONAL_COUNTED} optional "
            "properties. Leave them out."
        )


def _rewrite_discriminated_union(schema: Schema, graph: SchemaGraph) -> None:
    """Turn the oneOf of a discriminated union, as pydantic writes it, into an equal anyOf.

    The two are equal if each branch is an object whose tag has values that no other branch has.
    """
    discriminator = schema.get("discriminator")
    branches = schema.get("oneOf")
    if not isinstance(discriminator, dict) or not isinstance(branches, list) or "anyOf" in schema:
        return
    if not all(isinstance(branch, dict) and "$ref" in branch for branch in branches):
        return  # llguidance sees for itself whether these exclude each other

    tag = str(discriminator.get("propertyName"))
    targets = []
    taken_values: set[str] = set()
    for branch in branches:
        target = graph.target(branch)
        if isinstance(target, bool):
            return
        values = _tag_values(target, tag)
        if not values or values & taken_values:
            return
        taken_values |= values
        targets.append(target)

    schema["anyOf"] = schema.pop("oneOf")
    for target in targets:  # a tag with a default is not required, yet the union needs it
        required = _names_under(target, "required")
        if tag not in required:
            target["required"] = [*sorted(required), tag]


def _tag_values(schema: Schema, tag: str) -> set[str]:
    """Return the strings that an object allows for its tag, or none if it allows anything else."""
    properties = schema.get("properties")
    if schema.get("type") != "object" or not isinstance(properties, dict):
        return set()
    tag_schema = properties.get(tag)
    if not isinstance(tag_schema, dict):
        return set()
    values = [tag_schema["const"]] if "const" in tag_schema else tag_schema.get("enum")
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        return set()
    return set(values)


def _check_keys_and_patterns(subschemas: list[Schema], constants: list[object]) -> None:
    """Check the limits on keys, which are counted over the whole schema: allOf can gather them."""
    keys: set[str] = set()
    key_patterns: set[str] = set()
    for constant in constants:
        if isinstance(constant, dict):
            keys.update(constant)
    for schema in subschemas:
        keys |= _names_under(schema, "properties") | _names_under(schema, "required")
        key_patterns |= _names_under(schema, "patternProperties")
    if len(keys) > MAX_KEYS:
        raise ValueError(f"a schema can name at most {MAX_KEYS} different properties. Use fewer.")
    if len(key_patterns) > MAX_KEY_PATTERNS:
        raise ValueError(
            f"a schema can have at most {MAX_KEY_PATTERNS} patternProperties. Join them with |."
        )
    value_patterns = {str(schema["pattern"]) for schema in subschemas if "pattern" in schema}
    for pattern in key_patterns | value_patterns:
        check_pattern(pattern)


def _constants(subschemas: list[Schema]) -> list[object]:
    """Return the values in each const and enum, at any depth."""
    waiting: list[object] = []
    for schema in subschemas:
        waiting += [schema[keyword] for keyword in ("const", "enum") if keyword in schema]
    constants = []
    while waiting:
        value = waiting.pop()
        constants.append(value)
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
    return constants
