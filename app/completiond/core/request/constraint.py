"""The spellings of constrained output, reduced to one `Constraint`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from completiond.core.errors import incompatible, invalid, shown
from completiond.core.request.fields import Fields, Text
from completiond.core.request.subschemas import reachable

Kind = Literal["json", "regex", "choice", "grammar"]
KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")

# One line, spaced as json.dumps does. Given free whitespace, small models write nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
"""Those that llguidance enforces. It refuses others, which the standard lets us pass over."""
_MOST_NAMED = 20


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Kind
    source: str
    """The schema or the list of choices as JSON, or the regex or grammar itself."""
    field: str
    """Where the client put it."""
    prefix: str = ""
    """Text that must come before it, for token healing."""
    warnings: tuple[str, ...] = ()


def _object_or_text(value: object) -> object:
    if not isinstance(value, dict | str):
        raise ValueError("should be a JSON schema")
    return value


Schema = Annotated[dict[str, Any] | str, BeforeValidator(_object_or_text)]
Choices = Annotated[list[Text], Field(min_length=1, fail_fast=True)]


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="The schema is always enforced.")
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: Text | None = None
    choice: Choices | None = None
    grammar: Text | None = Field(None, description="GBNF or Lark.")


class ConstraintFields(Fields):
    response_format: ResponseFormat | None = Field(None, description="Ask for JSON.")
    structured_outputs: StructuredOutputs | None = Field(None, description="One constraint.")
    guided_json: Schema | None = Field(None, description="A JSON schema to follow.")
    guided_regex: Text | None = Field(None, description="A regular expression to match.")
    guided_choice: Choices | None = Field(None, description="Strings to choose from.")
    guided_grammar: Text | None = Field(None, description="A GBNF or Lark grammar to follow.")

    def constraint(self, max_chars: int) -> Constraint | None:
        given = [
            _constraint(field, kind, value, max_chars)
            for field, kind, value in self._spellings()
            if value not in (None, "")
        ]
        if len(given) > 1:
            raise incompatible(given[1].field, given[0].field)
        return given[0] if given else None

    def _spellings(self) -> list[tuple[str, Kind, Any]]:
        found = [(f"guided_{kind}", kind, getattr(self, f"guided_{kind}")) for kind in KINDS]
        if outputs := self.structured_outputs:
            values = {name.rstrip("_"): value for name, value in vars(outputs).items()}
            found += [(f"structured_outputs.{kind}", kind, values[kind]) for kind in KINDS]
            if outputs.json_object:
                found.append(("structured_outputs.json_object", "json", {"type": "object"}))
        if wanted := self.response_format:
            if (wanted.type == "json_schema") != (wanted.json_schema is not None):
                raise invalid("response_format.json_schema", 'goes with the type "json_schema".')
            if wanted.type != "text":
                schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
                found.append(("response_format", "json", schema))
        return found


def _constraint(field: str, kind: Kind, value: Any, max_chars: int) -> Constraint:
    warnings: tuple[str, ...] = ()
    try:
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        if len(text) > max_chars:
            raise invalid(field, f"is limited to {max_chars} characters; got {len(text)}.")
        if kind == "json":
            schema = {"x-guidance": _JSON_LAYOUT} | orjson.loads(text)
            warnings = _remove_unknown_formats(field, schema)
            text = orjson.dumps(schema).decode()
    except (ValueError, TypeError) as error:
        reason = error if isinstance(error, ValueError) else "it is no object, or too deep"
        raise invalid(field, f"should be a JSON schema: {reason}.") from None
    return Constraint(kind, text, field, warnings=warnings)


def _remove_unknown_formats(field: str, root: dict[str, Any]) -> tuple[str, ...]:
    """Return a warning for each."""
    names: dict[str, None] = {}
    for schema in reachable(root):
        if isinstance(name := schema.get("format"), str) and name not in _FORMATS:
            del schema["format"]
            names[name] = None
    warnings = [f"The format {shown(name)} in `{field}` is not enforced." for name in names]
    if len(warnings) > _MOST_NAMED:
        warnings[_MOST_NAMED:] = [f"Further formats in `{field}` are not enforced."]
    return tuple(warnings)
