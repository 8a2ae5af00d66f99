import shutil

import pytest

from tests.released.pinning import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of one release's files. A test runs for each, unless it names its own."""
    return request.param


@pytest.fixture
def home(release, tmp_path, monkeypatch):
    """A copy of the released files as the working directory, so that no fault can rewrite the originals."""
    folder = tmp_path.resolve() / "study"
    shutil.copytree(release, folder, ignore=shutil.ignore_patterns("expected", "__pycache__"))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def models(home, oracles):
    """The checkpoints that the study, the program and the interrupted run name."""
    return shutil.copytree(oracles / "four-methods", home / "four-methods")
