"""The default method: a local kernel model of the working set, and a linear model of everything."""

from relfeed_service.methods.auto.ensemble import fit_auto
from relfeed_service.methods.auto.questions import select_auto

__all__ = ["fit_auto", "select_auto"]
