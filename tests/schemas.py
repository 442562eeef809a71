"""Ten model-written JSON schemas of different kinds."""


def record(**properties):
    closed = {"additionalProperties": False, "required": list(properties)}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 1, "maximum": 120}),
    {"enum": ["red", "grün", 3, None]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, late={"type": "boolean"}),
    {"anyOf": [record(kind={"const": "circle"}, r=DIGIT), record(kind={"const": "box"}, w=DIGIT)]},
    record(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"}) | {"$defs": {"p": record(x=DIGIT)}},
    {"type": "array", "prefixItems": [WORD, {"type": ["null", "boolean"]}], "items": False},
    record(price={"type": "integer", "exclusiveMinimum": -50, "maximum": 50, "multipleOf": 5}),
    record(id=DIGIT, tags={"type": "array", "items": WORD, "maxItems": 2}) | {"required": ["id"]},
]
