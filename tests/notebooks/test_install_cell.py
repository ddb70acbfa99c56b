"""The notebooks' first cell, with IPython and pip, in an environment that lacks the package and has no network."""

import os
import shutil
import site
import venv
import zipfile

import nbformat
import pytest

from tests import tiny
from tests.notebooks.test_notebooks import NOTEBOOKS, tagged

CELL = tagged(nbformat.read(NOTEBOOKS[0], 4), "install").source
WHEEL = "jaxrl_llm-9-py3-none-any.whl"
# Colab's module exists only in Colab. Its upload saves the chosen files in the current folder, and returns them.
COLAB = """
import pathlib, shutil, sys, types
def upload():
    return {{pathlib.Path(shutil.copy(path, ".")).name: b"" for path in {chosen}}}
sys.modules["google.colab"] = types.SimpleNamespace(files=types.SimpleNamespace(upload=upload))
"""
BACKEND = f"""
import shutil
def build_wheel(folder, *_, **__):
    shutil.copy("{WHEEL}", folder)
    return "{WHEEL}"
"""


@pytest.fixture
def clone(tmp_path):
    """Of a package with our name that builds without a network. tests/install installs the real one."""
    for folder in ("jaxrl_llm", "notebooks"):
        (tmp_path / "my clone" / folder).mkdir(parents=True)
    (root := tmp_path / "my clone").joinpath("jaxrl_llm", "__init__.py").touch()
    (root / "backend.py").write_text(BACKEND)
    (root / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    with zipfile.ZipFile(root / WHEEL, "w") as wheel:
        wheel.writestr("jaxrl_llm/__init__.py", "print('Imported the new install')")
        wheel.writestr("jaxrl_llm-9.dist-info/METADATA", "Metadata-Version: 2.1\nName: jaxrl-llm\nVersion: 9\n")
        wheel.writestr("jaxrl_llm-9.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("jaxrl_llm-9.dist-info/RECORD", "")
    return root


@pytest.fixture
def run(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    # It sees this environment's libraries, but not the editable install, since .pth files don't nest.
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("libraries.pth").write_text(site.getsitepackages()[0])
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment |= {"PIP_NO_INDEX": "1", "IPYTHONDIR": str(tmp_path / "ipython")}

    def run(code, typed="", folder=tmp_path):
        (script := tmp_path / "cell.ipy").write_text(f"{code}\nimport jaxrl_llm")
        command = [tmp_path / "venv" / "bin" / "python", "-m", "IPython", "--colors=nocolor", script]
        return tiny.run(command, env=environment, cwd=folder, input=typed).stdout

    return run


def test_in_colab_it_installs_an_upload(run, clone, tmp_path):
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, clone.name)
    assert "Imported the new install" in run(COLAB.format(chosen=[archive]) + CELL)


def test_elsewhere_it_asks_for_a_path_once(run, clone):
    assert "Imported the new install" in run(CELL, typed=f"{clone / WHEEL}\n")
    assert run(CELL) == "Imported the new install\n"


def test_it_asks_nothing_in_a_clone(run, clone):
    assert run(CELL, folder=clone / "notebooks").endswith("Imported the new install\n")


def test_it_asks_nothing_when_the_form_has_a_url(run, clone):
    filled = CELL.replace('SOURCE = ""', f"SOURCE = {(clone / WHEEL).as_uri()!r}")
    assert "Imported the new install" in run(COLAB.format(chosen=[]) + filled)


def test_it_stops_when_the_upload_is_cancelled_or_is_no_package(run, clone):
    assert "ValueError: '' is not a folder, a file or a URL" in run(COLAB.format(chosen=[]) + CELL)
    assert "RuntimeError: pip did not install" in run(COLAB.format(chosen=[str(clone / "backend.py")]) + CELL)
