"""What programs are made of. An op takes a writer and a tensor, and writes lines that use it."""

from . import arithmetic, control, lookups, networks, shapes
from .table import grow

__all__ = ["arithmetic", "control", "grow", "lookups", "networks", "shapes"]
