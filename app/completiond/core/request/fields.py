"""How a JSON object becomes a typed model: lenient about spelling, loud about what it drops."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from completiond.core.errors import CompletionError, hint, invalid, shown


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("should not hold a lone surrogate") from None
    return text


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NUMERIC = BeforeValidator(_not_boolean)
Text = Annotated[str, AfterValidator(_encodable)]


class Fields(BaseModel):
    """Null means "not given", and unknown fields are kept so that they can be named."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise explain(error) from None

    def unknown(self, path: str = "") -> Iterator[tuple[str, str]]:
        """Each field that this model does not have, with a hint at the one that was meant."""
        for name in self.model_extra or ():
            yield path + name, hint(name, type(self).model_fields)
        yield from self.unknown_within(path)

    def unknown_within(self, path: str = "") -> Iterator[tuple[str, str]]:
        """The same for the objects nested in it."""
        values = vars(self)
        for name in sorted(self.model_fields_set):
            value = values.get(name)
            if isinstance(value, Fields):
                yield from value.unknown(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Fields):
                for number, item in enumerate(value):
                    yield from item.unknown(f"{path}{name}[{number}].")


def explain(error: ValidationError) -> CompletionError:
    """Pydantic's first complaint, as the field, the limit and the value."""
    first = error.errors(include_url=False)[0]
    field, *inner = first["loc"] or ("body",)
    path = str(field)
    for part in inner:
        if part != "[key]":
            path += f".{part[:40]}" if isinstance(part, str) else f"[{part}]"
    if first["type"] == "missing":
        return invalid(path, "is required.")
    complaint = first["msg"].removeprefix("Value error, ").replace(" after validation", "")
    if first["type"] in ("model_type", "dict_type"):
        complaint = "should be an object"
    elif " should " in complaint and first["type"] != "value_error":
        complaint = complaint[complaint.index("should ") :]
    message = f"`{path}` {complaint}; got {shown(first['input'])}."
    return CompletionError(message, param=str(field))
