"""`placement`: what each device does in an executed step."""

from multi_gpu.diagnostics.placement.measure import placement
from multi_gpu.diagnostics.placement.report import DeviceWork, PlacementReport

__all__ = ["DeviceWork", "PlacementReport", "placement"]
