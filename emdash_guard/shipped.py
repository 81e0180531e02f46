"""Where the shipped suites and fixtures are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries both folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

SUITES = _ROOT / "suites"
FIXTURES = _ROOT / "fixtures"
