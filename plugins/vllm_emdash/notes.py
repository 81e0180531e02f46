"""What a worker notes about each sampled token, and its way to the scheduler.

Notes leave the device with the tokens themselves, so nothing waits for them.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import ModelRunnerOutput

Notes = dict[str, NDArray[np.generic]]
"""Tables with a row for each request of the step: `stepped_in`, `dial` and `figures`."""
TakeNotes = Callable[[Tensor], dict[str, Tensor]]

_due: list[tuple[list[str], TakeNotes]] = []


class NotedOutput(ModelRunnerOutput):
    notes: Notes


def note_step(request_ids: list[str], take: TakeNotes) -> None:
    """Have `take` called with the tokens that this step samples."""
    _due[:] = [(request_ids, take)]


@cache
def carry_notes() -> None:
    """vLLM's output has no field for a plugin, so the model runner gets a class that adds one."""
    from vllm.v1.worker.gpu import model_runner

    stock: Any = model_runner.AsyncOutput

    class NotingOutput(stock):
        def __init__(self, model_runner_output: Any, sampler_output: Any, **rest: Any) -> None:
            request_ids, take = _due.pop() if _due else (None, None)
            is_due = take is not None and request_ids is model_runner_output.req_ids
            taken = take(sampler_output.sampled_token_ids) if take and is_due else {}
            # Queued ahead of the event that `get_output` waits for.
            self._notes = {name: t.to("cpu", non_blocking=True) for name, t in taken.items()}
            super().__init__(model_runner_output, sampler_output, **rest)

        def get_output(self) -> Any:
            output = super().get_output()
            if not self._notes:
                return output
            noted = NotedOutput(**{one.name: getattr(output, one.name) for one in fields(output)})
            noted.notes = {name: table.numpy() for name, table in self._notes.items()}
            return noted

    model_runner.AsyncOutput = NotingOutput
