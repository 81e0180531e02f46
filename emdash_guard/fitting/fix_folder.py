"""Writing the folder of a fix, without leaving half of one or losing a user's files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files import require_writable, write_file
from emdash_guard.measuring.fix_record import FIX_FILE, FixRecord, read_fix
from emdash_guard.model.digests import file_digest
from emdash_guard.steering.lora import CONFIG, WEIGHTS

SUITE_FILE, REPORT_FILE, SYSTEM_FILE = "fix.suite.yaml", "report.html", "system.txt"
MARKERS_FILE = "markers.yaml"
_USUAL_FILES = (CONFIG, WEIGHTS, SUITE_FILE, REPORT_FILE, SYSTEM_FILE, MARKERS_FILE)
_UNFINISHED = ".unfinished-"


def replaceable_files(out: Path, *, force: bool) -> list[Path]:
    """The files of an earlier fix that a new one may replace. Raises if `out` cannot be used."""
    try:
        if (out.exists() or out.is_symlink()) and not out.is_dir():
            raise InputError(f"{out} exists, and is not a folder. Name a new folder in --out.")
        require_writable(out)
        held = (
            [p for p in out.iterdir() if not p.name.startswith(_UNFINISHED)] if out.exists() else []
        )
        if not held:
            return []
        if (earlier := read_fix(out)) is None:
            raise InputError(
                f"{out} holds files that `fix` did not write. Name a new or empty folder in --out."
            )
        if not force:
            raise InputError(f"{out} holds an earlier fix. Name a new folder, or add --force.")
        in_the_way = [path for path in held if path.name in (*earlier.files, *_USUAL_FILES)]
        for path in in_the_way:
            if not path.is_file() or earlier.files.get(path.name) != file_digest(path):
                raise _not_ours(path)
        return in_the_way
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error


@contextmanager
def new_fix(out: Path, record: FixRecord, *, force: bool) -> Iterator[Path]:
    """An empty folder. If the block succeeds, its files and the record become the fix in `out`."""
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=out) as name:
            yield (staged := Path(name))
            files = {path.name: file_digest(path) for path in sorted(staged.iterdir())}
            written = record.model_copy(update={"files": files})
            write_file(staged / FIX_FILE, written.model_dump_json(indent=2))
            # Fitting takes long, so the folder may have changed since it was checked.
            earlier = replaceable_files(out, force=force)
            for path in (out / file for file in files):
                if path.exists() and path not in earlier:
                    raise _not_ours(path)
            # Without its config, a folder is no adapter. So that file goes first and comes last.
            for path in sorted(earlier, key=lambda path: path.name != CONFIG):
                path.unlink()
            for file in sorted([FIX_FILE, *files], key=lambda file: file == CONFIG):
                (staged / file).replace(out / file)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from error
    finally:
        if is_new:
            with suppress(OSError):  # It is removed only if it is still empty.
                out.rmdir()


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} is not as `fix` left it, so it will not be replaced. Move it, or name a new "
        "folder in --out."
    )
