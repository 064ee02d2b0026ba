"""The spellings of constrained output, reduced to one `Constraint`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from completiond.core.errors import invalid
from completiond.core.fields import Fields, Text

Kind = Literal["json", "regex", "choice", "grammar"]
KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")

# One line, spaced as json.dumps does. Given free whitespace, small models write nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Kind
    source: str
    """The schema or the list of choices as JSON, or the regex or grammar itself."""
    field: str
    """Where the client put it."""
    prefix: str = ""
    """Text that must come before it, for token healing."""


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
            Constraint(kind, _source(field, kind, value, max_chars), field)
            for field, kind, value in self._spellings()
            if value not in (None, "")
        ]
        if len(given) > 1:
            raise invalid(given[1].field, f"cannot be combined with `{given[0].field}`.")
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


def _source(field: str, kind: Kind, value: Any, max_chars: int) -> str:
    try:
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        if len(text) > max_chars:
            raise invalid(field, f"is limited to {max_chars} characters; got {len(text)}.")
        if kind == "json":
            text = orjson.dumps({"x-guidance": _JSON_LAYOUT} | orjson.loads(text)).decode()
    except (ValueError, TypeError) as error:
        reason = error if isinstance(error, ValueError) else "it is no object, or too deep"
        raise invalid(field, f"should be a JSON schema: {reason}.") from None
    return text
