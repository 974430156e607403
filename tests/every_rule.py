"""A pytest plug-in for runs of the whole suite: it fails the run if no test has used some rule."""

import inspect

import pytest

from metatensor.core.registry import all_operators
from metatensor.tracing import dispatch

used = set()


def pytest_configure():
    resolve = dispatch.resolve

    def noting(operator, *arguments):
        used.add(operator.name)
        return resolve(operator, *arguments)

    # Frames outside the package count as the user's, and errors would point at this one.
    noting.__code__ = noting.__code__.replace(co_filename=resolve.__code__.co_filename)
    dispatch.resolve = noting


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    used.update(getattr(node, "workeroutput", {}).get("used", ()))


def unused_rules():
    """Overloads and derived forms that share a function are one rule."""
    names = {}
    for operator in all_operators(installed=False):
        names.setdefault(inspect.unwrap(operator.rule), set()).add(operator.name)
    return sorted(min(each) for each in names.values() if not each & used)


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["used"] = sorted(used)
    elif not session.exitstatus and (unused := unused_rules()):
        print(f"\nno test uses the rules of: {', '.join(unused)}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
