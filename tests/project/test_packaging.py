"""The package installs with pip alone, and then works with NumPy alone."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import pydecode

ROOT = Path(__file__).parents[2]
BUILD_FILES = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]

# What an installed copy reports. The tokens are those of stream version 1.
REPORT = """
import importlib.metadata, json, sys
import numpy as np
import pydecode

logits = np.arange(1000) * 37 % 101 / 16
pydecode.set_num_threads(2)
print(json.dumps({
    "file": pydecode.__file__,
    "installed": sorted(d.name for d in importlib.metadata.distributions()),
    "tokens": [int(pydecode.sample(logits, seed=42, step=step)) for step in range(4)],
    "log_softmax": pydecode.log_softmax(np.zeros(4, np.float32)).tolist(),
    "denormal": sys.float_info.min / 2,
    "threads": pydecode.get_num_threads(),
}))
"""


def run(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PYDECODE"))}
    result = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_sources(target):
    built = shutil.ignore_patterns("*.so", "_openblas", "__pycache__")
    for folder in ("csrc", "pydecode"):
        shutil.copytree(ROOT / folder, target / folder, ignore=built)
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, target)
    return target


def install_and_report(folder, *requirements, **variables):
    """Install into a new venv in `folder`, check that the copy works, and return its report."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", *requirements, cwd=folder, **variables)
    report = json.loads(run(python, "-c", REPORT, cwd=folder))
    assert Path(report["file"]).is_relative_to(folder / "venv")
    assert report["installed"] == ["numpy", "pydecode-lm"]
    assert report["tokens"] == [756, 420, 177, 120]
    assert report["log_softmax"] == pytest.approx([-1.386294] * 4)
    assert report["denormal"] > 0
    assert pydecode.__version__ in run(folder / "venv/bin/pydecode", "info", cwd=folder)
    return report


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Build a wheel by way of the source distribution, which shows that one to be complete."""
    pytest.importorskip("build")
    source = copy_sources(tmp_path_factory.mktemp("source"))
    run(sys.executable, "-m", "build", cwd=source)
    (path,) = (source / "dist").glob("*.whl")
    return path


@pytest.mark.install
@pytest.mark.slow
def test_the_wheel_is_for_the_stable_abi_and_holds_openblas_and_the_types(wheel):
    assert wheel.name.startswith(f"pydecode_lm-{pydecode.__version__}-cp311-abi3-")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    shipped = ["_core.abi3.so", "_core.pyi", "py.typed", "_openblas/LICENSE.txt"]
    modules = [path.relative_to(ROOT).as_posix() for path in (ROOT / "pydecode").rglob("*.py")]
    assert names >= {*modules, *(f"pydecode/{name}" for name in shipped)}
    assert any(name.startswith("pydecode/_openblas/libscipy_openblas.") for name in names)
    assert all(name.startswith(("pydecode/", "pydecode_lm-")) for name in names)


@pytest.mark.install
@pytest.mark.slow
def test_the_wheel_samples_outside_the_checkout_with_the_oldest_numpy(wheel, tmp_path):
    oldest = "numpy==1.26.*" if sys.version_info < (3, 13) else "numpy"
    install_and_report(tmp_path, wheel, oldest)


@pytest.mark.install
@pytest.mark.slow
def test_an_install_from_git_samples_without_openmp_and_despite_fast_math_flags(tmp_path):
    source = copy_sources(tmp_path / "source")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add sources"]):
        run(*git, *arguments, cwd=source)
    report = install_and_report(
        tmp_path, f"git+{source.as_uri()}", PYDECODE_NO_OPENMP="1", CFLAGS="-Ofast -ffast-math"
    )
    assert report["threads"] == 1


def test_importing_the_unbuilt_tree_says_how_to_build_it(tmp_path):
    # -S leaves out the hook of an editable install, which would find the extension built there.
    path = os.pathsep.join(entry for entry in sys.path if entry.endswith("-packages"))
    result = subprocess.run(
        [sys.executable, "-S", "-c", "import pydecode"],
        cwd=copy_sources(tmp_path),
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    message = result.stderr.rpartition("\nImportError: ")[2]
    assert "\nImportError: " in result.stderr
    assert "pip install -e" in message
