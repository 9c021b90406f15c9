"""Every selector and ranker by name, and the presets that pair them."""

from dataclasses import dataclass, field
from typing import Self

from relfeed_service.methods import auto
from relfeed_service.methods.base import Ranker, Selector
from relfeed_service.methods.parameters import MethodError, Parameters
from relfeed_service.methods.rankers import least_squares, minimax, rocchio, svm
from relfeed_service.methods.selectors import designs, simple

RANKERS: dict[str, Ranker] = {
    "auto": auto.fit_auto,
    "laprls": least_squares.fit_laprls,
    "ridge": least_squares.fit_ridge,
    "svm": svm.fit_svm,
    "mpm": minimax.fit_mpm,
    "bmpm": minimax.fit_bmpm,
    "rocchio": rocchio.fit_rocchio,
}

SELECTORS: dict[str, Selector] = {
    "auto": auto.select_auto,
    "claprid": designs.select_claprid,
    "covted": designs.select_covted,
    "lod": designs.select_lod,
    "ted": designs.select_ted,
    "svm_active": simple.select_near_boundary,
    "top": simple.select_top,
    "random": simple.select_random,
}

PRESETS = {
    "auto": ("auto", "auto"),
    "claprid": ("claprid", "laprls"),
    "covted": ("covted", "ridge"),
    "svm_active": ("svm_active", "svm"),
    "bmpm": ("top", "bmpm"),
    "mpm": ("top", "mpm"),
    "svm": ("top", "svm"),
    "laprls": ("top", "laprls"),
    "rocchio": ("top", "rocchio"),
}


@dataclass(frozen=True)
class Method:
    selector: str
    ranker: str
    parameters: Parameters = field(default_factory=Parameters)

    @classmethod
    def from_names(cls, preset: str, selector: str, ranker: str, parameters: Parameters) -> Self:
        """Return the `preset`, by default auto. A non-empty `selector` or `ranker` overrides its own."""
        for category, name, valid_names in (
            ("method", preset, PRESETS),
            ("selector", selector, SELECTORS),
            ("ranker", ranker, RANKERS),
        ):
            if name and name not in valid_names:
                raise MethodError(f"unknown {category} {name[:80]!r}: choose from {', '.join(valid_names)}")
        default_selector, default_ranker = PRESETS[preset or "auto"]
        return cls(selector or default_selector, ranker or default_ranker, parameters)
