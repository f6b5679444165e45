"""The backend's settings, which are the `OPSERVE_CUDA_*` variables."""

from typing import Literal

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from opserve.errors import Invalid


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OPSERVE_CUDA_", env_ignore_empty=True, frozen=True)

    memory_bytes: ByteSize | None = Field(default=None, gt=0)  # of each device; by default, most of what is free
    attention: Literal["triton", "pytorch"] = "triton"  # for the calls that both give the same meaning


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        fault = error.errors()[0]
        name = f"OPSERVE_CUDA_{fault['loc'][0]}".upper()
        raise Invalid(f"{name} cannot be {fault['input']!r}: {fault['msg']}", "device") from None
