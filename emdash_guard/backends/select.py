"""Choosing the backend that the settings call for."""

from dataclasses import fields

from emdash_guard.backends.base import Backend, BackendSettings
from emdash_guard.backends.recorded import RecordedBackend
from emdash_guard.backends.vllm.launch import vllm_problem, vllm_version
from emdash_guard.errors import InputError, SteeringError, did_you_mean
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import recording
from emdash_guard.model.placement import place
from emdash_guard.steering.steering import UNSTEERED

_LOCAL_SETTINGS = ("dtype", "batch_size", "trust_remote_code")
# The settings that apply only to some backends.
_OWN_SETTINGS = {
    "transformers": ("device", *_LOCAL_SETTINGS),
    "vllm": _LOCAL_SETTINGS,
    "endpoint": ("endpoint", "reuse_endpoint", "served_as", "server_sampling"),
    "recorded": ("text_field", "prompt_field", "where"),
}


def open_backend(settings: BackendSettings) -> Backend:
    """A backend for these settings. No model is loaded and no server is contacted yet."""
    name = _backend_name(settings)
    _check(settings, name)
    if name == "endpoint":
        from emdash_guard.backends.endpoint.backend import EndpointBackend

        return EndpointBackend(settings)
    file = recording(settings.model)
    if name == "recorded":
        if file is None:
            raise InputError(
                f"The recorded backend needs a file, and '{settings.model}' is not one."
            )
        return RecordedBackend(file, settings)
    if file is not None:
        raise InputError(
            f"'{settings.model}' is a file or a run, and {name} needs a model's folder."
        )
    if name == "vllm":
        from emdash_guard.backends.vllm.backend import VllmBackend

        return VllmBackend(settings)
    from emdash_guard.backends.local import TransformersBackend

    backend = TransformersBackend(settings)
    if settings.backend is None and _vllm_would_be_faster(settings) and vllm_version():
        backend.notes.append(
            f"This run uses transformers, which is slower on a GPU, because {vllm_problem()}. "
            "To use vLLM, run: pip install 'emdash-guard[vllm]'"
        )
        progress.announce(backend.notes[-1])
    return backend


def is_recorded(settings: BackendSettings) -> bool:
    """Whether `--model` names a file of responses, or a run."""
    return _backend_name(settings) == "recorded"


def _backend_name(settings: BackendSettings) -> str:
    if not settings.model.strip():
        raise InputError("No model was named.")
    if settings.backend is not None:
        name = settings.backend.strip().casefold()
        if name not in _OWN_SETTINGS:
            raise InputError(f"Unknown backend '{name}'. {did_you_mean(name, _OWN_SETTINGS)}")
        return name
    if settings.endpoint is not None:
        return "endpoint"
    if recording(settings.model):
        return "recorded"
    return "vllm" if _vllm_would_be_faster(settings) and not vllm_problem() else "transformers"


def _vllm_would_be_faster(settings: BackendSettings) -> bool:
    return not settings.needs_readings and settings.device == "auto" and place().kind == "cuda"


def _check(settings: BackendSettings, name: str) -> None:
    defaults = {field.name: field.default for field in fields(settings)}
    for owner, own in _OWN_SETTINGS.items():
        foreign = [setting for setting in own if setting not in _OWN_SETTINGS[name]]
        given = [setting for setting in foreign if getattr(settings, setting) != defaults[setting]]
        if given:
            raise InputError(
                f"The setting '{given[0]}' is for the {owner} backend, and this run uses {name}."
            )
    for setting in ("batch_size", "concurrency", "timeout"):
        value = getattr(settings, setting)
        if value is not None and not value > 0:
            raise InputError(f"The setting '{setting}' must be above 0, not {value}.")
    if (settings.max_requests or 0) < 0:
        raise InputError(f"The setting 'max_requests' cannot be {settings.max_requests}.")
    if name == "endpoint" and settings.steering.other_weights:
        raise InputError(
            f"The setting 'other_weights' is for a local backend, and this run uses {name}."
        )
    if name == "recorded" and settings.steering != UNSTEERED:
        raise SteeringError(f"The {name} backend cannot apply a circuit or a guard.")
