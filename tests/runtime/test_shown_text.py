"""Text made of a size pins it, unless the callee is one that only shows text."""

import io
import logging
import string
import sys
import warnings

import pytest

import metatensor as mt
from metatensor.torch import function

logger = logging.getLogger(__name__)
say = print


class Store:
    def write(self, text):
        self.text = text

    def info(self, *parts):
        self.text = parts[0]

    def tell(self, text):
        logger.warning("the model says: %s", text)


class NotAnError:
    def __init__(self, text):
        self.text = text


def folded_if(x, text):
    return x.view(-1, 4) if text.strip() == "6" else x


def by_a_method_named_write(x):
    store = Store()
    store.write(f"{x.shape[0]}")
    return folded_if(x, store.text)


def by_a_logger_that_is_none(x):
    logger = Store()
    logger.info(str(x.shape[0]))
    return folded_if(x, logger.text)


def by_a_class_named_like_an_error(x):
    kept = NotAnError(f"{x.shape[0]}")
    return folded_if(x, kept.text)


def by_printing_into_a_buffer(x):
    buffer = io.StringIO()
    print(x.shape[0], file=buffer)
    return folded_if(x, buffer.getvalue())


def by_a_call_inside_print(x):
    store = Store()
    print(store.write(f"{x.shape[0]}"))
    return folded_if(x, store.text)


def by_the_standard_library(x):
    return folded_if(x, string.Template("$rows").substitute(rows=x.shape[0]))


@pytest.mark.parametrize(
    "model",
    [
        by_a_method_named_write,
        by_a_logger_that_is_none,
        by_a_class_named_like_an_error,
        by_printing_into_a_buffer,
        by_a_call_inside_print,
        by_the_standard_library,
    ],
)
def test_text_that_is_kept_pins_the_size(model):
    for marked in model, function(model):
        report = mt.check(marked, mt.empty(mt.Dim("n", max=7)))
        assert (report.holds(n=5), report.holds(n=6)) == (True, False)


def on_rank_zero(*parts, **options):
    print(*parts, **options)


def described(x):
    return f"{x.shape[0]} rows"


def talks(x):
    rows, log, store = x.shape[0], logging.getLogger("model"), Store()
    say(f"{rows}", tuple(x.shape), file=sys.stderr)
    sys.stdout.write(f"{rows} rows\n".upper())
    log.warning("%s rows", rows)
    logging.getLogger("model").warning(" by ".join([str(size) for size in x.shape]))
    warnings.warn(f"{rows} rows", DeprecationWarning, stacklevel=1)
    on_rank_zero("got", f"{rows}")
    store.tell(text=f"{rows}")
    message = described(x)
    message += f", and {rows} more"
    print(message if x.ndim else "nothing")
    return x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_that_is_only_shown_leaves_the_size_free():
    for marked in talks, function(talks):
        report = mt.check(marked, mt.spec("float32[n]"))
        assert (report.verdict, report.path_count, report.assumptions) == ("ok", 1, [])
