"""The subschemas that a JSON Schema uses, and the limits on how its references connect them."""

import contextlib
import dataclasses
import graphlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urljoin

from pydecode._inputs.limits import MAX_REFERENCE_DEPTH, MAX_SCHEMA_DEPTH, MAX_SUBSCHEMAS
from pydecode._inputs.scalars import show

Schema = dict[str, Any]
Location = tuple[str, ...]  # the keys and indices that lead from the root to a value

_MAPS = ("properties", "patternProperties")
_APPLICATORS = ("allOf", "anyOf", "oneOf")
_ITEMS_AND_REST = ("items", "prefixItems", "additionalItems", "additionalProperties")
CONSTRAINTS = frozenset(
    {*_MAPS, *_APPLICATORS, *_ITEMS_AND_REST, "$ref", "type", "const", "enum", "required"}
    | {"minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength"}
    | {"pattern", "format", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)


def intersects(schema: Schema) -> bool:
    """Say whether llguidance must merge subschemas to compile this one."""
    keywords = schema.keys() & CONSTRAINTS
    if len(keywords) > 1 and not keywords.isdisjoint({"$ref", *_APPLICATORS}):
        return True
    return isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1


def _children(schema: Schema) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _APPLICATORS or keyword in _ITEMS_AND_REST:
            yield from value if isinstance(value, list) else [value]


@dataclasses.dataclass
class _Definition:
    """The root or the target of a reference, as far as its own references."""

    subschemas: list[Schema] = dataclasses.field(default_factory=list)
    targets: list[Location] = dataclasses.field(default_factory=list)
    depth: int = 0


class SchemaGraph:
    """A schema with its references resolved. Making one refuses a schema past the limits."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._values: dict[Location, Any] = {}
        self._named: dict[tuple[str, str], Location] = {}  # by a resource's address and an anchor
        self._addresses: dict[int, str] = {}  # of the resource that each object lies in
        self._index(root, (), "file:///")
        self._targets: dict[int, Location] = {}
        self._definitions: dict[Location, _Definition] = {}
        waiting: list[Location] = [()]
        count = 0
        while waiting:
            if (location := waiting.pop()) not in self._definitions:
                definition = self._definitions[location] = self._read(self._values[location])
                waiting += definition.targets
                _check_size(count := count + len(definition.subschemas))
        self._check_depth()
        self._check_expanded_size((), {})
        self._check_ends()
        # A definition may lie within another, so they share subschemas.
        everywhere = (one for each in self._definitions.values() for one in each.subschemas)
        self.subschemas = list({id(schema): schema for schema in everywhere}.values())

    def target(self, schema: Schema) -> Any:
        """Return what a subschema refers to."""
        return self._values[self._targets[id(schema)]]

    def make_references_absolute(self) -> None:
        """Spare llguidance nested $ids: it resolves a $ref in the resource that it came from."""
        address = self._addresses[id(self._root)]
        if all(other == address for other in self._addresses.values()):
            return
        self._root[self._id_keyword] = address
        for schema in self.subschemas:
            if "$ref" in schema:
                keys = self._targets[id(schema)]
                pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
                schema["$ref"] = f"{address}#{quote(pointer)}"

    def _index(self, value: Any, location: Location, address: str) -> None:
        if len(location) > MAX_SCHEMA_DEPTH:
            raise ValueError(
                f"it is nested too deeply: the most is {MAX_SCHEMA_DEPTH} levels. Move inner parts "
                "to $defs."
            )
        if isinstance(value, dict | bool):
            self._values[location] = value
        if isinstance(value, dict):
            if isinstance(name := value.get(self._id_keyword), str):
                resource, _, anchor = name.partition("#")
                address = urljoin(address, resource)
                self._named.setdefault((address, anchor), location)
            if isinstance(name := value.get("$anchor", value.get("$dynamicAnchor")), str):
                self._named.setdefault((address, name), location)
            self._named.setdefault((address, ""), location)
            self._addresses[id(value)] = address
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._index(item, (*location, str(key)), address)

    def _resolve(self, schema: Schema) -> Location:
        resource, _, fragment = str(schema["$ref"]).partition("#")
        address, fragment = urljoin(self._addresses[id(schema)], resource), unquote(fragment)
        anchor, *keys = fragment.split("/")
        if (start := self._named.get((address, anchor))) is not None:
            location = (*start, *(key.replace("~1", "/").replace("~0", "~") for key in keys))
            if location in self._values:
                return location
        raise ValueError(
            f"the $ref {show(schema['$ref'])} leads to no part of the schema, and no other file is "
            'read. Put the definition in "$defs", and write "#/$defs/NAME".'
        )

    def _read(self, start: Any) -> _Definition:
        definition, level = _Definition(), [start]
        while level := [schema for schema in level if isinstance(schema, dict)]:
            definition.depth += 1
            definition.subschemas += level
            level = [child for schema in level for child in _children(schema)]
        for schema in definition.subschemas:
            if "$ref" in schema:
                self._targets[id(schema)] = self._resolve(schema)
                definition.targets.append(self._targets[id(schema)])
        return definition

    def _check_depth(self) -> None:
        """Bound llguidance's recursion, which enters each definition at most once."""
        definitions = self._definitions
        order = graphlib.TopologicalSorter({key: one.targets for key, one in definitions.items()})
        with contextlib.suppress(graphlib.CycleError):  # it still gives those that reach no cycle
            order.prepare()
        depths: dict[Location, int] = {}
        while ready := order.get_ready():
            for key in ready:
                below = max((depths[target] for target in definitions[key].targets), default=0)
                depths[key] = definitions[key].depth + below
            order.done(*ready)
        recursive = sum(one.depth for key, one in definitions.items() if key not in depths)
        if recursive + max(depths.values(), default=0) > MAX_REFERENCE_DEPTH:
            raise ValueError(
                f"its $refs lead too deep: the most is {MAX_REFERENCE_DEPTH} subschemas within "
                "each other. Shorten the chains of references."
            )

    def _check_expanded_size(self, location: Location, sizes: dict[Location, int]) -> int:
        """Count a definition with the copies that merges make, which can double at each level."""
        if location not in sizes:
            definition = self._definitions[location]
            sizes[location] = size = len(definition.subschemas)
            is_copied = any(map(intersects, definition.subschemas))
            for target in definition.targets:
                copy = self._check_expanded_size(target, sizes)
                size += copy if is_copied else 0
            _check_size(size)
            sizes[location] = size
        return sizes[location]

    def _check_ends(self) -> None:
        """Refuse a schema whose value must hold itself, so that no text could ever be whole."""
        needs: dict[int, list[int]] = {}
        waiting = [self._root]
        while waiting:
            if id(schema := waiting.pop()) not in needs:
                parts = [part for part in self._needed(schema) if isinstance(part, dict)]
                needs[id(schema)] = list(map(id, parts))
                waiting += parts
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError:
            raise ValueError(
                "its $refs form a cycle that no value can end. Make a step of it optional."
            ) from None

    def _needed(self, schema: Schema) -> Iterator[Any]:
        if "$ref" in schema:
            yield self.target(schema)
        if isinstance(schema.get("allOf"), list):
            yield from schema["allOf"]
        properties, required = schema.get("properties"), schema.get("required")
        if schema.get("type") == "object" and isinstance(properties, dict):
            names = required if isinstance(required, list) else []
            yield from (properties.get(str(name)) for name in names)
        if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
            yield schema.get("items")


def _check_size(subschemas: int) -> None:
    if subschemas > MAX_SUBSCHEMAS:
        raise ValueError(
            f"it is too large: the most is {MAX_SUBSCHEMAS} subschemas, in which a $ref that is "
            "merged with other keywords counts as a copy. Use fewer."
        )
