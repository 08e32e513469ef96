"""A schema or a pattern is followed exactly, or refused at once."""

import json
import math
import random
from decimal import Decimal

import jsonschema
import pytest

from tests.engine.constraints.grammars import walks, written
from tests.hf import vocabularies

BIG = 2**53 + 1
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


@pytest.fixture(scope="module")
def tokenizer():
    return vocabularies.byte_level()


def chain(links, link):
    """Return a schema in which each definition refers to the next."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"const": "end"}}}


def nested(levels):
    return {"items": nested(levels - 1)} if levels else {}


def pet(kind, **more):
    properties = {"kind": {"const": kind}, "legs": {"enum": [2, 4]}}
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


def exactly(text):
    return json.loads(text, parse_float=Decimal)


SCHEMAS = [
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
    {"type": "number", "minimum": -1.5, "exclusiveMaximum": -1},
    {"allOf": [{"type": "number", "exclusiveMinimum": 7}, {"exclusiveMaximum": 7.25}]},
    {"$schema": DRAFT_4, "type": "number", "minimum": 1, "exclusiveMinimum": True, "maximum": 1.1},
    {"type": "integer", "minimum": 2**53 - 3, "maximum": 2**53},
    {"type": "integer", "minimum": -20, "maximum": 99, "multipleOf": 7},
    {"enum": [10**18, -(2**53), [0.1, {"a": 1e-7}]]},
    {"const": {"maximum": 5, "$ref": "#/nowhere", "min_length": True}},
    {
        "type": "boolean",
        "default": BIG,
        "x-own": {"$ref": "other.json"},
        "$defs": {"a": {"not": {}}},
    },
    {
        "$schema": DRAFT_7,
        "type": "array",
        "items": [{"const": 1}],
        "allOf": [{"maxItems": 3}],
        "additionalItems": {"const": 2},
    },
    {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
    {
        "$ref": "#/$defs/a%20b~1",
        "$defs": {"a b/": {"$ref": "#c"}, "c": {"$anchor": "c", "const": 1}},
    },
    {
        "$ref": "inner.json#/$defs/a",
        "$id": "https://example.com/outer.json",
        "$defs": {
            "b": {"const": "outer"},
            "in": {"$id": "inner.json", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"const": 2}}},
        },
    },
    {
        "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/hen"}],
        "discriminator": {"propertyName": "kind"},
        "$defs": {"cat": pet("cat"), "hen": pet("hen")},
    },
    chain(100, lambda reference: reference),
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_random_walks_fit_by_jsonschema(tokenizer, schema):
    given = json.dumps(schema)
    validator = jsonschema.validators.validator_for(schema)(exactly(given))
    for result in walks(tokenizer, json_schema=schema, bias={tokenizer.eos_token_id: 2}):
        validator.validate(exactly(result.text))
    assert json.dumps(schema) == given


def test_floats_of_17_digits_are_kept_to_the_last_or_refused(tokenizer):
    rng, kept = random.Random(0), 0
    for number in [rng.random() * 10 ** rng.randint(-9, 3) for _ in range(12)]:
        exact = Decimal(repr(number))
        for text in (f"{exact:f}9", f"{Decimal(repr(math.nextafter(number, math.inf))):f}"):
            bounded = {"type": "number", "minimum": 0, "maximum": number}
            assert Decimal(written(tokenizer, text, json_schema=bounded).text) <= exact
        try:
            result = written(tokenizer, "", json_schema={"const": number})
        except ValueError as error:
            assert repr(number) in str(error)  # noqa: PT017
        else:
            assert Decimal(result.text) == exact
            kept += 1
    assert kept > 6


def test_the_largest_int64_is_an_exact_maximum(tokenizer):
    schema = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}
    assert written(tokenizer, str(2**63 - 1), json_schema=schema).text == str(2**63 - 1)
    assert int(written(tokenizer, str(2**63), json_schema=schema).text) < 2**63


class Record:
    """Stands for a pydantic model."""

    @staticmethod
    def model_json_schema():
        return {"properties": {"id": {"$ref": "#/$defs/Id"}}, "$defs": {"Id": {"minimum": BIG}}}


REFUSED = [
    ({"const": BIG}, f"{BIG} is too large"),
    ({"enum": ["a", [{"id": -BIG}]]}, f"{BIG} is too large"),
    ({"items": {"type": "integer", "maximum": 2**64 - 1}}, "maximum 18446744073709551615 is too"),
    ({"type": "integer", "exclusiveMinimum": 2**53}, r"2\*\*53"),
    ({"type": "integer", "const": 1e20}, r"2\*\*53"),
    ({"const": 10**400}, r"2\*\*53"),
    (f'{{"const": {BIG}.0}}', r"2\*\*53"),
    (Record, f"{BIG} is too large"),
    ({"multipleOf": 123456789}, "multipleOf 123456789 is too large"),
    ({"multipleOf": 4 * 10**9}, "multipleOf 4000000000 is too large"),
    ({"allOf": [{"multipleOf": 65536}, {"multipleOf": 65537}]}, "cannot be merged"),
    ({"type": "string", "max_length": 3}, "Write 'maxLength'"),
    ({"name": "string", "age": "integer"}, "any JSON would fit"),
    ({"$schema": DRAFT_7, "items": {"dependentRequired": {"a": ["b"]}}}, r"Leave out \$schema"),
    ({"$schema": DRAFT_4, "const": 1}, r"Leave out \$schema"),
    ({"dependencies": {"a": ["b"]}}, "does not follow dependencies"),
    ({"prefixItems": [{"const": 1}], "additionalItems": False}, "would be ignored"),
    ({"type": "object", "minProperties": 2}, "counts a key again"),
    ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    ({"oneOf": [{"minimum": 0}, {"maximum": 1}], "x-guidance": {"coerce_one_of": True}}, "anyOf"),
    ({"$ref": "other.json"}, "leads to no part"),
    ({"$ref": "#"}, "no value can end"),
    ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value can end"),
    (chain(3000, lambda reference: reference), "the most is 500"),
    (chain(2000, lambda reference: {"anyOf": [reference, {"$ref": "#"}]}), "the most is 500"),
    (chain(300, lambda reference: {"properties": {"a": reference}}), "the most is 500"),
    (chain(40, lambda reference: {"prefixItems": [reference | {"minItems": 0}] * 2}), "too large"),
    (nested(150), "the most is 120"),
    ({"required": [str(n) for n in range(30_000)]}, "at most 5000 different"),
    ({"enum": [[dict.fromkeys(map(str, range(30_000)))]]}, "at most 5000 different"),
    ({"properties": dict.fromkeys(map(str, range(500)), True), "minProperties": 1}, "at most 100"),
    ({"patternProperties": {f"^{n}$": True for n in range(1000)}}, "at most 100"),
    ({"type": "string", "pattern": "^a{1000000000}$"}, "at most 100000"),
    ({"const": "a" * 200_000}, "at most 100000"),
]


@pytest.mark.parametrize(("schema", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_schema_that_cannot_be_followed_is_refused(tokenizer, schema, message):
    with pytest.raises(ValueError, match=f"json_schema cannot be used: .*{message}"):
        walks(tokenizer, json_schema=schema)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("[ab]((a{1000}){1000}){1000}", "at most 100000 characters"),
        ("a?" * 10_000, "at most 5000 quantifiers"),
        ("a|" * 2**20, "at most 1048576 characters"),
        ("(" * 1000 + "a" + ")" * 1000, "nest"),
        ("(?x) a  # first\n b", "one line"),
        ("a\\", "lone backslash"),
        (r"[^\s\S]", "no text fits"),
    ],
    ids=range(7),
)
def test_a_regex_that_cannot_be_followed_is_refused(tokenizer, pattern, message):
    with pytest.raises(ValueError, match=f"regex cannot be used: .*{message}"):
        walks(tokenizer, regex=pattern)


@pytest.mark.parametrize(
    "pattern", [r"a{0,1000000000}", r"(b{60000}|c{60000}|a)", r"\x{100000}?a[{9999999}]?", "(?x) a"]
)
def test_a_regex_within_the_limits_is_taken(tokenizer, pattern):
    assert written(tokenizer, "a", regex=pattern).text == "a"
