"""Tests also run on the oldest transformers declared, which lacks a few things."""

import pytest
import transformers
from packaging.version import Version


def needs_transformers(version, reason):
    return pytest.mark.skipif(Version(transformers.__version__) < Version(version), reason=reason)
