import itertools

import pytest

from .oracle import write_model


@pytest.fixture
def onnx_file(tmp_path):
    """Writes a graph in ONNX's text syntax to a new file, and returns its path."""
    numbers = itertools.count()
    return lambda text, **options: write_model(tmp_path / f"model{next(numbers) or ''}.onnx", text, **options)
