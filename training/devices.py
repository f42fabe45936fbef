"""Where the learner runs, and how it runs fast there."""

from collections.abc import Callable, Hashable

import torch

from spar.errors import BadInput
from spar.settings import TrainingSettings


def configure_torch(settings: TrainingSettings) -> torch.device:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(settings.threads)
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay into these, which are very slow
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if settings.device == "auto" else settings.device)
    if (device.index or 0) >= torch.cuda.device_count():
        raise BadInput(f"training.device is {settings.device}, and torch sees no such GPU.")
    torch.cuda.set_device(device.index or 0)
    return device


class Captures:
    """Runs work as a CUDA graph. These networks' kernels take less time to run than Python takes to launch them.

    The work must not read a tensor's value on the host, and must be the same whenever its key is.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if not self._enabled:
            work()
        elif key in self._graphs:
            self._graphs[key].replay()
        else:
            # Capturing runs nothing. The eager run before it is this call's work, and warms the libraries.
            side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                work()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
                work()
            self._graphs[key] = graph

    def forget(self) -> None:
        """Call when the work's tensors have been replaced."""
        self._graphs.clear()
