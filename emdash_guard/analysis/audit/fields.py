"""Which fields of a data set hold the answers."""

from emdash_guard.errors import InputError
from emdash_guard.files.record import Record
from emdash_guard.files.responses import CONVERSATION_FIELDS, TEXT_FIELDS, find_text_field

SIDES = ("chosen", "rejected")
_SPELLINGS = ("{}", "{}_response", "response_{}", "text_{}", "{}_messages")
_OTHER_PAIRS = (("preferred_output", "non_preferred_output"),)
_PAIRS = (*(tuple(name.format(side) for side in SIDES) for name in _SPELLINGS), *_OTHER_PAIRS)
_CONVERSATIONS = ("conversations", "conversation")

KNOWN_FIELDS = (*(name for pair in _PAIRS for name in pair), *_CONVERSATIONS)
KNOWN_FIELDS += (*TEXT_FIELDS, *CONVERSATION_FIELDS)


def named_fields(
    chosen: str | None, rejected: str | None, text_field: str | None
) -> dict[str, str] | None:
    """The field of each side as the user named them, or None if they are to be found."""
    if text_field and (chosen or rejected):
        raise InputError("--text-field is for SFT data, and --chosen and --rejected for pairs.")
    if chosen or rejected:
        return {"chosen": chosen or "chosen", "rejected": rejected or "rejected"}
    return {"response": text_field} if text_field else None


def find_fields(record: Record) -> dict[str, str]:
    for pair in _PAIRS:
        if all(map(record.has, pair)):
            return dict(zip(SIDES, pair, strict=True))
    # Half a pair is more likely a slip than SFT data.
    if half := [name for pair in _PAIRS for name in pair if record.has(name)]:
        raise record.error(
            f"there is a field {half[0]!r}, but not the other side of the pair. Name both with "
            "--chosen and --rejected, or audit one side with --text-field."
        )
    for name in _CONVERSATIONS:
        if record.has(name):
            return {"response": name}
    try:
        return {"response": find_text_field(record)}
    except InputError as error:
        raise InputError(f"{error} For pairs, name --chosen and --rejected.") from None
