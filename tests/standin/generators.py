"""Random generators that say they are CUDA's, and draw as the CPU's."""

from typing import Any, ClassVar

import torch


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Takes the place of ``torch.Generator``."""

    _place: torch.device
    _of_cards: ClassVar[dict[int, "Generator"]] = {}  # by address: the dispatcher hands a kernel a new Python object

    def __new__(cls, device: torch.device | str = "cpu") -> Any:
        if torch.device(device).type == "cpu":
            return torch._C.Generator()
        self = super().__new__(cls)
        self._place = torch.device(device)
        cls._of_cards[self._cdata] = self  # type: ignore[attr-defined]
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._place

    def clone_state(self) -> torch.Generator:
        return Generator(self._place).set_state(self.get_state())

    def manual_seed(self, seed: int) -> torch.Generator:
        _refuse_in_capture()
        return super().manual_seed(seed)

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        _refuse_in_capture()
        return super().set_state(state)


def _refuse_in_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("Cannot set a CUDA generator during CUDA graph capture.")


def for_kernel(given: Any, index: int) -> torch.Generator:
    """The generator that a kernel on device ``index`` draws from."""
    if given is None:
        return torch.cuda.default_generators[index]
    if given._cdata not in Generator._of_cards:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return given
