"""The folders tests/numpy, tests/onnx and tests/torch do not hide the libraries that they are named after."""

import sys
from pathlib import Path

import numpy
import onnx
import torch

TESTS = Path(__file__).resolve().parent


def test_the_real_libraries_are_imported():
    assert TESTS not in [Path(each).resolve() for each in sys.path]
    for library in numpy, onnx, torch:
        assert TESTS not in Path(library.__file__).resolve().parents
