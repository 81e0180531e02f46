"""Which model to inspect, and how it is sampled."""

from dataclasses import dataclass

from emdash_guard.model.exchange import Sampling
from emdash_guard.steering.circuit import Circuit

SAMPLING = Sampling(temperature=0.7, top_p=0.9)


@dataclass(frozen=True)
class Options:
    model: str
    circuit: Circuit | None = None
    other_weights: bool = False
    sampling: Sampling = SAMPLING
    max_tokens: int = 256
    seed: int = 0
    device: str = "auto"
    dtype: str = "auto"
