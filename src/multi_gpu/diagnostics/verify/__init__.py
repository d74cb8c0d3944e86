"""Checks, on the user's own model and batch, that the wrapper changes nothing but rounding."""

from multi_gpu.diagnostics.verify.check import verify
from multi_gpu.diagnostics.verify.report import CountResult, VerificationReport

__all__ = ["CountResult", "VerificationReport", "verify"]
