"""The base of every settings class."""

import os
from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from airflow_provider_rayllm.errors import ConfigError


class Effect(Enum):
    CHANGES_ANSWERS = auto()
    SIZES_THE_ENGINE = auto()
    STEERS_THE_RUN = auto()


_Value = TypeVar("_Value")
# Each field of a job's spec is one of these. The last two cover all the fields inside their value.
Answers = Annotated[_Value, Effect.CHANGES_ANSWERS]
Sizes = Annotated[_Value, Effect.SIZES_THE_ENGINE]
Steers = Annotated[_Value, Effect.STEERS_THE_RUN]


def path_text(value: Any) -> Any:
    """The text of a path object, of Airflow's ``ObjectStoragePath`` or of an ``Asset``. All else is left."""
    if hasattr(type(value), "storage_options"):  # an ObjectStoragePath in a bucket is no PathLike
        if options := sorted(value.storage_options.keys() - {"conn_id"}):  # Azure's long form has one too
            raise ConfigError(
                f"The path {value} has options of its own ({', '.join(options)}), which a job cannot take. "
                f"Put them in a connection, and write {value.protocol}://CONNECTION@BUCKET/KEY."
            )
        return str(value)
    if not isinstance(value, os.PathLike):
        return value
    if "/" not in getattr(value, "uri", "/"):
        raise ConfigError(f"The asset {os.fspath(value)!r} is only a name. As a path, it needs a uri.")
    return os.fspath(value)


def _path_texts(value: Any) -> Any:
    return list(map(path_text, value)) if isinstance(value, list | tuple) else path_text(value)


PathText = Annotated[str, BeforeValidator(path_text)]
Paths = Annotated[str | list[str], BeforeValidator(_path_texts)]


class Settings(BaseModel):
    """Refuses an unknown field with the nearest right name."""

    # Validators are built on first use, which keeps DAG parsing quick. Inputs may hold secrets.
    model_config = ConfigDict(extra="forbid", defer_build=True, hide_input_in_errors=True)

    positional: ClassVar[tuple[str, ...]] = ()
    effect_of_all: ClassVar[Effect | None] = None
    """For a class whose fields all have the same."""

    def __init__(self, /, *values: Any, **fields: Any) -> None:
        if len(values) > len(self.positional):
            raise TypeError(f"{type(self).__name__} takes at most {len(self.positional)} positional values")
        super().__init__(**dict(zip(self.positional, values, strict=False)), **fields)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            data = cls._normalize(dict(data))
            for name in data:
                if name not in cls.model_fields:
                    from airflow_provider_rayllm.spec.places import hint_for  # which imports every class

                    raise ValueError(f"unknown setting {name!r}. {hint_for(str(name), cls.model_fields)}")
        return data

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Rewrite other accepted spellings to this class's fields."""
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate ``data``, raising a `ConfigError` with one line for each wrong setting."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ConfigError(_explain(error)) from None

    @classmethod
    def part_of(cls, whole: Self) -> Self:
        """This class's fields alone, from an instance of a subclass."""
        fields = {name: getattr(whole, name) for name in cls.model_fields}
        return cast(Self, cls.model_construct(**fields))

    @classmethod
    def declared_effect(cls, name: str) -> Effect | None:
        marks = (mark for mark in cls.model_fields[name].metadata if isinstance(mark, Effect))
        return next(marks, cls.effect_of_all)

    @classmethod
    def fields_with(cls, effect: Effect) -> list[str]:
        """A field changes answers unless it declares otherwise."""
        return [
            name
            for name in cls.model_fields
            if (cls.declared_effect(name) or Effect.CHANGES_ANSWERS) is effect
        ]

    def changed_fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as JSON. A field added later leaves this as it is."""
        return self.model_dump(mode="json", exclude_defaults=True)


def _explain(error: ValidationError) -> str:
    lines = []
    for problem in error.errors(include_url=False):
        # Pydantic puts the names of union members and validators into the location.
        where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        message = problem["msg"].removeprefix("Value error, ")
        lines.append(f"{where}: {message}" if where else message)
    return "\n".join(dict.fromkeys(lines))
