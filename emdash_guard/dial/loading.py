"""Getting an inspector ready, in steps that can be shown. torch is imported by the first."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from emdash_guard.dial.inspection import InspectOptions
from emdash_guard.markers.built_in import BUILT_IN, usual_contrast
from emdash_guard.model.checkpoint import find_checkpoint

if TYPE_CHECKING:
    from emdash_guard.dial.inspector import Inspector

STEPS = ("Finding its files", "Importing torch", "Loading the weights", "Measuring each push")


def load_inspector(
    options: InspectOptions, begun: Callable[[int], None] = lambda _: None
) -> "Inspector":
    """`begun` gets the number of each of `STEPS` as it starts."""
    begun(0)
    checkpoint = find_checkpoint(options.model, trust_remote_code=options.trust_remote_code)
    begun(1)
    from emdash_guard.dial.inspector import Inspector
    from emdash_guard.mining.subject import load_subject
    from emdash_guard.steering.fit import check_readable, stored_shape

    marker = options.marker or BUILT_IN["em_dash"]
    contrast = usual_contrast(marker)
    if circuit := options.circuit:
        check_readable(circuit, stored_shape(checkpoint), checkpoint.names)
        if not options.marker or marker.name == circuit.marker:
            marker, contrast = circuit.find_markers()[0], circuit.contrast
    begun(2)
    subject = load_subject(
        checkpoint, [marker], contrast, device=options.device, dtype=options.dtype
    )
    begun(3)
    return Inspector(subject, options)
