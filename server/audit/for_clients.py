"""The server's references that a client is sent, to score its own samples with."""

from fedsieve.common.data import Samples
from fedsieve.common.protocol.notes import ClientScore
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.scores import Mask
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings
from fedsieve.common.storage.files import Arrays
from fedsieve.server.audit.references import References
from fedsieve.server.audit.sampling import sample_shareable
from fedsieve.server.audit.shadow import Shadow


def client_score(settings: AuditSettings) -> ClientScore:
    """A client imports nothing on the server's word."""
    return "difference" if settings.score == "difference" else "ratio"


def shared_references(
    shadow: Shadow, anchor: Samples, references: References, settings: AuditSettings
) -> tuple[list[Arrays], Mask]:
    """Their weights, and which of the shadow set's units each has seen."""
    seen = sample_shareable(shadow, settings, generator(references.method.seed, "shared"))
    sets = (shadow.samples_of(units) + anchor for units in seen)
    # With nothing safe to train on, an untrained model leaves the clients their plain errors.
    models = (references.model(samples, f"shared-{i}") for i, samples in enumerate(sets))
    return [FlatModel(model).export(CHANGING) for model in models], seen
