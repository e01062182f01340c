"""The built-in models. Each is built from a schema."""

from fedsieve.common.models.convolutional import cnn, convnet
from fedsieve.common.models.factors import Factors
from fedsieve.common.models.plain import linear, mlp
from fedsieve.common.models.tabular import Tabular

__all__ = ["MODELS", "Factors"]

MODELS = {
    "tabular": Tabular,
    "convnet": convnet,
    "factors": Factors,
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
}
