"""Keep a part of a model in fp32. This folder needs only torch, so it can be copied as a whole."""

from .block import in_fp32
from .cast import cast_except
from .island import fp32_island

__all__ = ["cast_except", "fp32_island", "in_fp32"]
