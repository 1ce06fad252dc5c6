"""The returns of fixed policies, against which scores are normalised."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReferenceReturns:
    """Mean episode returns of the reference policies of a task."""

    random: float
    do_nothing: float
    behaviour: float
    """The policy that collected the data; for M-R, its medium half."""
    expert: float

    def normalize(self, score: float) -> float:
        """Return `score` on the scale where `random` is 0 and `expert` is 1."""
        return (score - self.random) / (self.expert - self.random)
