"""The base of every group of options that a user writes."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Every key acts or is an error, and no value changes type: `true` is not the number 1."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )
