"""What a summary says of how a curve was fitted."""

from __future__ import annotations

from typing import Any

from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import CurveLayout
from linbayes.core.fits.curves import CurveFit
from linbayes.core.methods.method import Method, scale_sentences
from linbayes.errors import listing


def curve_sentences(method: Method[Any], fit: CurveFit, layout: CurveLayout) -> list[str]:
    """Give a named curve's equation, the parameters' scales, and the source of the intervals."""
    function, sentences = layout.curve.function, []
    if isinstance(function, NamedCurve):
        what = "probability" if fit.classifies else "mean"
        sentences.append(f"The {what} at x is {function.equation.format(x='x')}.")
    for scale in dict.fromkeys(scale for scale in function.scales if not scale.linear):
        names = [n for n, own in zip(function.names, function.scales, strict=True) if own is scale]
        sentences.append(f"Fitted on the {scale.scale} scale: {listing(names)}.")
    if fit.drawn is not None:
        sentences.append("The posterior is found by importance sampling, and keeps its skew.")
    elif layout.has_scales:
        sentences.append(
            "The curve is taken as linear about the estimates, as by Lindstrom and Bates's method."
        )
    elif not fit.classical:
        sentences.append("The posterior is that of the curve's tangent at its estimates.")
    if not fit.classical:
        sentences += scale_sentences(layout)
    else:
        kind = "restricted likelihood" if method.entry.restricted else "likelihood"
        sentences += scale_sentences(layout, f"maximise the {kind}")
    if noise := getattr(method, "noise", None):
        sentences.append(f"The log of the spread follows {noise}.")
    if fit.precisions and not fit.known_errors:
        sentences.append("Weights are precisions, so the noise is that of a row of weight 1.")
    if fit.is_widened:
        sentences.append("The rows vary more than the family allows, and intervals allow for that.")
    return sentences
