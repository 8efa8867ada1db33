"""A layer's last few traces, by what they were made from."""

import itertools
from collections.abc import Callable, Hashable

from snn.ops.codegen.tracing import Traced

_KEPT = 8
_SERIALS = itertools.count()


class TraceCache:
    """A copy starts empty."""

    def __init__(self) -> None:
        self.serial = next(_SERIALS)
        """No other cache has it."""
        self._kept: dict[Hashable, Traced] = {}
        self._unsteady = False

    def traced(self, call: Hashable, fingerprint: Callable[[], Hashable], trace: Callable[[], Traced]) -> Traced | None:
        """``None`` for a step whose traces differ, as those of one that counts its calls or has a generator do."""
        if self._unsteady:
            return None
        read = fingerprint()
        known = self._kept.get((call, read))
        if known is not None and read is not None:
            return known
        traced = trace()
        suspect = known is None if read is None else fingerprint() != read
        if suspect and repr(trace()) != repr(traced):  # As text, a NaN equals itself.
            self._unsteady = True
            return None
        self._kept = dict([*self._kept.items(), ((call, read), traced)][-_KEPT:])
        return traced

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return TraceCache, ()
