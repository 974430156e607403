"""Whose code a file is follows from where Python installs packages, and not from a folder's name."""

import runpy
import sysconfig

import metatensor as mt
from metatensor.runtime.locations import Origin, origin_of_file

SOURCE = """
def compared(x):
    return x.view(-1, 4) if f"{x.shape[0]}" == "6" else x

def looked_up(x):
    try:
        return x.new_zeros(8)[x.new_ones(x.shape[0]).long().cumsum(0)]
    except IndexError:
        return x
"""


def model_in(folder, name):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(SOURCE)
    return runpy.run_path(str(folder / "net.py"))[name]


def test_a_folder_is_not_installed_by_its_name(tmp_path):
    report = mt.check(model_in(tmp_path / "site-packages", "compared"), mt.spec("float32[n]"))
    assert (report.verdict, report.holds(n=6)) == ("undecided", False)
    assert origin_of_file(sysconfig.get_path("purelib") + "/net.py") is Origin.INSTALLED
    assert origin_of_file(runpy.__file__) is Origin.PYTHON


def test_the_report_states_what_it_guessed_about_installed_code(tmp_path, monkeypatch):
    (tmp_path / "net-1.0.dist-info").mkdir()
    (tmp_path / "net-1.0.dist-info" / "RECORD").write_text("net.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert origin_of_file(str(tmp_path / "train.py")) is Origin.USER
    for name, line in ("compared", "net.py:3"), ("looked_up", "net.py:7"):
        report = mt.check(model_in(tmp_path, name), mt.spec("float32[n]"))
        (guess,) = report.assumptions
        assert line in guess
        assert "Installed code" in str(report)
