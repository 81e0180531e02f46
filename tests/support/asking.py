"""Short ways to make requests and collect a backend's responses."""

from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message


def ask(prompt="Say hello.", system=None, **settings):
    turns = [Message("system", system)] if system else []
    return Request((*turns, Message("user", prompt)), **settings)


def responses(backend, requests):
    """In the order of the requests."""
    finished = dict(backend.generate(requests))
    return [finished[position] for position in range(len(requests))]
