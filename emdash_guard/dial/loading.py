"""Getting an inspector ready, in steps that can be shown. torch is imported by the first."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from emdash_guard.dial.inspection import InspectOptions
from emdash_guard.dial.remote import NEEDS_THE_WEIGHTS, RemoteInspector
from emdash_guard.errors import InputError
from emdash_guard.markers.built_in import BUILT_IN, usual_contrast
from emdash_guard.model.checkpoint import find_checkpoint

if TYPE_CHECKING:
    from emdash_guard.dial.inspector import Inspector


def steps(options: InspectOptions) -> tuple[str, ...]:
    local = ("Finding its files", "Importing torch", "Loading the weights", "Measuring each push")
    return ("Asking the server for its circuit",) if options.endpoint else local


def require_local(inspector: "Inspector | RemoteInspector", what: str) -> "Inspector":
    if isinstance(inspector, RemoteInspector):
        raise InputError(f"{what} {NEEDS_THE_WEIGHTS}")
    return inspector


def load_inspector(
    options: InspectOptions, begun: Callable[[int], None] = lambda _: None
) -> "Inspector | RemoteInspector":
    """`begun` gets the number of each of its `steps` as it starts."""
    begun(0)
    if options.endpoint:
        return RemoteInspector(options)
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
