"""Counting the epochs of a plain loop, where it shows only afterwards whether a pass has trained."""


class EpochCount:
    """Its methods return by how much the epoch's number changes."""

    def __init__(self) -> None:
        self.has_trained = False
        """Whether the epoch with the present number has had a backward or an update."""
        self._has_advanced = False
        self._awaits_training = False
        """Whether a pass has ended without a backward, which a step without a loader may make up for."""

    def begin(self, *, has_loader: bool) -> int:
        """A step without a loader stays in the epoch of the pass before it."""
        self._has_advanced = self.has_trained and (has_loader or self._awaits_training)
        self._awaits_training = False
        if self._has_advanced:
            self.has_trained = False
        return int(self._has_advanced)

    def end(self) -> int:
        """A pass that has not trained gives its number back."""
        if self.has_trained or not self._has_advanced:
            return 0
        self.has_trained = True
        self._has_advanced = False
        self._awaits_training = True
        return -1
