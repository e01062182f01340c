"""An attack: --attack examples.extensions.attack:against_the_signs"""

from torch import Tensor

from fedsieve.lab.attacks import View


def against_the_signs(view: View) -> Tensor:
    """Push every coordinate the wrong way, by many times the honest spread."""
    return view.mean - 20 * view.mean.sign() * view.spread
