"""The numbers on which `Sieve` rests."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SieveConstants:
    """They were chosen on skewed Fashion-MNIST: docs/robustness.md. Change them for research.

    A client's **level** is the root mean square of its signs over the rounds. A **sign** is how
    far it falls outside what honest data could give, in units of the clients' spread.

    >>> from fedsieve.server import Sieve, SieveConstants
    >>> Sieve(constants=SieveConstants(excluded_at=2)).constants.excluded_at
    2
    """

    excluded_at: float = 1.5
    """Trust falls from 1 at level 1, to 0 at this level."""
    min_trust: float = 0.1
    """Less than this counts as none, since its effect on the step would not show."""
    max_sign: float = 4
    """The most that one round can count against a client."""
    suspicion_memory: float = 0.99
    """The share of a client's suspicion that is kept from one round to the next."""
    outlier_norm: float = 2.5
    """A gradient that is this many times its bound is at level 1 at once."""
    chance_norm: float = 0
    """A length that any honest gradient may have. No bound on norms or gains falls below it."""
    alike_sizes: float = 3
    """Clients count alike while their sizes lie within this factor. That serves the smaller."""

    gain_memory: float = 0.9
    """The share of a client's past gains along the steps that is kept each round."""
    min_gain_spread: float = 0.1
    """The least spread of those gains, as a share of the steps' own."""
    clients_for_a_spread: int = 7
    """With fewer clients the spread is widened, since it may be small by luck."""

    class_room: float = 1.4
    """A gradient may be this many times its part along a class's, which comes from few samples."""
    share_room: float = 4
    """For the same reason, a client may hold this many times what that part suggests of a class."""
    share_range: tuple[float, float] = (0.6, 2)
    """The least and the most of its own norm that a class is allowed to explain."""

    weights: tuple[float, float, float] = (2, 2, 1.4)
    """What each sign counts for: working against the others, pulling its own way, cancelling."""
    weights_in_doubt: tuple[float, float, float] = (1, 1, 0.4)
    """The same where the anchor lacks a class, so that an oddity may be that class."""
    benefit_of_doubt: tuple[float, float, float] = (0.7, 0, 0.7)
    """How much of each sign is then forgiven a client that is out, and so falls behind."""

    ridge: float = 1e-3
    """Keeps the consensus finite where gradients are nearly alike."""
    search_starts: int = 20
    """From how many clients the search for colluders starts."""
    search_refinements: int = 2
    """How often it improves each guess."""
    min_agreement: float = 0.1
    """Under this usual gain there is no consensus to cancel, as near an optimum."""
    min_consensus_spread: float = 0.25
    """The least spread of the gains along the consensus."""
    class_margin: float = 0.5
    """By how much of itself a class's gain along it may be off."""
    max_search_score: float = 6
    """The most that one client counts for, when guesses are compared."""
