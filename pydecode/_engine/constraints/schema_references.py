"""The subschemas that a JSON Schema uses, and the limits on how its references connect them."""

import contextlib
import dataclasses
import graphlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from pydecode._inputs.limits import MAX_REFERENCE_DEPTH, MAX_SCHEMA_DEPTH, MAX_SUBSCHEMAS
from pydecode._inputs.scalars import show

Schema = dict[str, Any]
Location = tuple[str, ...]  # the keys and indices that lead from the root to a value

_ROOT: Location = ()
_MAPS = ("properties", "patternProperties")
_APPLICATORS = ("allOf", "anyOf", "oneOf")
_ITEMS_AND_REST = ("items", "prefixItems", "additionalItems", "additionalProperties")
# The keywords that llguidance follows.
CONSTRAINTS = frozenset(
    {*_MAPS, *_APPLICATORS, *_ITEMS_AND_REST, "$ref", "type", "const", "enum", "required"}
    | {"minItems", "maxItems", "minProperties", "maxProperties", "minLength", "maxLength"}
    | {"pattern", "format", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)


def merges_subschemas(schema: Schema) -> bool:
    """Say whether llguidance must intersect subschemas to compile this one."""
    keywords = schema.keys() & CONSTRAINTS
    if len(keywords) > 1 and not keywords.isdisjoint({"$ref", *_APPLICATORS}):
        return True
    return isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1


def _children(schema: Schema) -> list[Schema]:
    """Return the subschemas right under a schema, other than true and false."""
    values: list[object] = []
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            values += value.values()
        elif keyword in _APPLICATORS or keyword in _ITEMS_AND_REST:
            values += value if isinstance(value, list) else [value]
    return [value for value in values if isinstance(value, dict)]


class _AnchorName(NamedTuple):
    """The address of a resource, and an anchor in it, which for the resource itself is empty."""

    address: str
    anchor: str


class _SchemaIndex:
    """Every place in a schema that a $ref can lead to. Making one refuses deep nesting.

    An $id makes its subschema a *resource*, against whose address the $refs within are resolved.
    """

    def __init__(self, root: Schema) -> None:
        self.id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self.schemas: dict[Location, Schema | bool] = {}
        self.addresses: dict[int, str] = {}  # by an object's `id`, that of the resource it lies in
        self._anchors: dict[_AnchorName, Location] = {}
        self._add(root, _ROOT, "file:///")

    def _add(self, value: object, location: Location, address: str) -> None:
        if len(location) > MAX_SCHEMA_DEPTH:
            raise ValueError(
                f"it is nested too deeply: the most is {MAX_SCHEMA_DEPTH} levels. Move inner parts "
                "to $defs."
            )
        if isinstance(value, bool):
            self.schemas[location] = value
        elif isinstance(value, list):
            for index, item in enumerate(value):
                self._add(item, (*location, str(index)), address)
        elif isinstance(value, dict):
            self.schemas[location] = value
            address = self._add_names(value, location, address)
            self.addresses[id(value)] = address
            for key, item in value.items():
                self._add(item, (*location, key), address)

    def _add_names(self, schema: Schema, location: Location, outer_address: str) -> str:
        """Note the names that a subschema has, and return the address of its resource."""
        address = outer_address
        identifier = schema.get(self.id_keyword)
        if isinstance(identifier, str):
            resource, _, fragment = identifier.partition("#")
            address = urljoin(outer_address, resource)
            self._anchors.setdefault(_AnchorName(address, fragment), location)
        anchor = schema.get("$anchor", schema.get("$dynamicAnchor"))
        if isinstance(anchor, str):
            self._anchors.setdefault(_AnchorName(address, anchor), location)
        # The first subschema with an address is the resource itself.
        self._anchors.setdefault(_AnchorName(address, ""), location)
        return address

    def resolve(self, schema: Schema) -> Location:
        """Return where a subschema's $ref leads."""
        resource, _, fragment = str(schema["$ref"]).partition("#")
        address = urljoin(self.addresses[id(schema)], resource)
        anchor, *pointer = unquote(fragment).split("/")
        start = self._anchors.get(_AnchorName(address, anchor))
        if start is not None:
            keys = [key.replace("~1", "/").replace("~0", "~") for key in pointer]
            location = (*start, *keys)
            if location in self.schemas:
                return location
        raise ValueError(
            f"the $ref {show(schema['$ref'])} leads to no part of the schema, and no other file is "
            'read. Put the definition in "$defs", and write "#/$defs/NAME".'
        )


@dataclasses.dataclass
class _Definition:
    """The root or the target of a $ref, with all that lies within it up to its own $refs."""

    subschemas: list[Schema] = dataclasses.field(default_factory=list)
    targets: list[Location] = dataclasses.field(default_factory=list)  # where those $refs lead
    depth: int = 0  # the levels of its subschemas


class SchemaGraph:
    """A schema with its references resolved. Making one refuses a schema past the limits.

    `subschemas` lists each object that the root holds or refers to as a schema, once.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._index = _SchemaIndex(root)
        self._targets: dict[int, Location] = {}  # by the `id` of a subschema with a $ref
        self._definitions: dict[Location, _Definition] = {}
        self._read_definitions()
        self._check_depth()
        self._expanded_size(_ROOT, sizes={})
        self._check_values_can_end()
        # A definition may lie within another, so they share subschemas.
        by_id = {}
        for definition in self._definitions.values():
            for schema in definition.subschemas:
                by_id[id(schema)] = schema
        self.subschemas = list(by_id.values())

    def target(self, schema: Schema) -> Schema | bool:
        """Return what a subschema's $ref refers to."""
        return self._index.schemas[self._targets[id(schema)]]

    def make_references_absolute(self) -> None:
        """Spare llguidance nested $ids: it resolves a $ref in the resource that it came from."""
        root_address = self._index.addresses[id(self._root)]
        if all(address == root_address for address in self._index.addresses.values()):
            return
        self._root[self._index.id_keyword] = root_address
        for schema in self.subschemas:
            if "$ref" in schema:
                keys = self._targets[id(schema)]
                pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
                schema["$ref"] = f"{root_address}#{quote(pointer)}"

    def _read_definitions(self) -> None:
        """Read the root, and each definition that can be reached from it."""
        waiting = [_ROOT]
        subschema_count = 0
        while waiting:
            location = waiting.pop()
            if location in self._definitions:
                continue
            definition = self._read_definition(self._index.schemas[location])
            self._definitions[location] = definition
            waiting += definition.targets
            subschema_count += len(definition.subschemas)
            _check_size(subschema_count)

    def _read_definition(self, top: Schema | bool) -> _Definition:
        definition = _Definition()
        level = [top] if isinstance(top, dict) else []
        while level:
            definition.depth += 1
            definition.subschemas += level
            level = [child for schema in level for child in _children(schema)]
        for schema in definition.subschemas:
            if "$ref" in schema:
                target = self._index.resolve(schema)
                self._targets[id(schema)] = target
                definition.targets.append(target)
        return definition

    def _check_depth(self) -> None:
        """Bound llguidance's recursion, which enters each definition at most once.

        At worst, it goes through all the definitions that reach a cycle, and then down the longest
        chain of the others.
        """
        chain_depths = self._chain_depths()
        worst = max(chain_depths.values(), default=0)
        for location, definition in self._definitions.items():
            if location not in chain_depths:
                worst += definition.depth
        if worst > MAX_REFERENCE_DEPTH:
            raise ValueError(
                f"its $refs lead too deep: the most is {MAX_REFERENCE_DEPTH} subschemas within "
                "each other. Shorten the chains of references."
            )

    def _chain_depths(self) -> dict[Location, int]:
        """Return, for each definition that reaches no cycle, its depth with its $refs followed."""
        sorter = graphlib.TopologicalSorter(
            {location: definition.targets for location, definition in self._definitions.items()}
        )
        with contextlib.suppress(graphlib.CycleError):  # it still gives those that reach no cycle
            sorter.prepare()
        depths: dict[Location, int] = {}
        while ready := sorter.get_ready():
            for location in ready:
                definition = self._definitions[location]
                below = max((depths[target] for target in definition.targets), default=0)
                depths[location] = definition.depth + below
            sorter.done(*ready)
        return depths

    def _expanded_size(self, location: Location, sizes: dict[Location, int]) -> int:
        """Count a definition's subschemas with the copies that merges make, and refuse too many.

        The copies can double the count at each level. `sizes` holds what is counted so far.
        """
        if location in sizes:
            return sizes[location]
        definition = self._definitions[location]
        size = len(definition.subschemas)
        sizes[location] = size  # what a cycle that leads back here counts
        copies_its_targets = any(map(merges_subschemas, definition.subschemas))
        for target in definition.targets:
            target_size = self._expanded_size(target, sizes)
            if copies_its_targets:
                size += target_size
        _check_size(size)
        sizes[location] = size
        return size

    def _check_values_can_end(self) -> None:
        """Refuse a schema whose value must hold itself, so that no text could ever be whole."""
        needs: dict[int, list[int]] = {}  # between the `id`s of subschemas
        waiting = [self._root]
        while waiting:
            schema = waiting.pop()
            if id(schema) in needs:
                continue
            needed = [value for value in self._unavoidable(schema) if isinstance(value, dict)]
            needs[id(schema)] = [id(subschema) for subschema in needed]
            waiting += needed
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError:
            raise ValueError(
                "its $refs form a cycle that no value can end. Make a step of it optional."
            ) from None

    def _unavoidable(self, schema: Schema) -> Iterator[object]:
        """Yield the subschemas that every value of a schema, or a part of that value, must fit."""
        if "$ref" in schema:
            yield self.target(schema)
        if isinstance(schema.get("allOf"), list):
            yield from schema["allOf"]
        if schema.get("type") == "object":
            properties = schema.get("properties")
            required = schema.get("required")
            if isinstance(properties, dict) and isinstance(required, list):
                for name in required:
                    yield properties.get(str(name))
        if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
            yield schema.get("items")


def _check_size(subschema_count: int) -> None:
    if subschema_count > MAX_SUBSCHEMAS:
        raise ValueError(
            f"it is too large: the most is {MAX_SUBSCHEMAS} subschemas, in which a $ref that is "
            "merged with other keywords counts as a copy. Use fewer."
        )
