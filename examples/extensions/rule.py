"""A rule: rule.name = "examples.extensions.rule:shortest" """

from torch import Tensor

from fedsieve.server import Selection


def shortest(gradients: Tensor, *, anchor: Tensor | None = None) -> Selection:
    """Trust the shorter half of the gradients."""
    norms = gradients.norm(dim=1)
    trusted = norms <= norms.median()
    return Selection(mean=gradients[trusted].mean(dim=0), trusted=trusted, deviations=norms)
