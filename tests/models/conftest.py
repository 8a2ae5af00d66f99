import logging

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny GPT-2 folder whose weights are not those of `tiny.model()`."""
    return str(tiny.save(tiny.model(seed=1), tmp_path_factory.mktemp("base")))


@pytest.fixture
def chatter(capfd, monkeypatch, recwarn):
    """Gives all that was printed, logged or warned since it was last called."""
    records, handler = [], logging.Handler()
    handler.emit = records.append
    for library in ("transformers", "huggingface_hub"):
        monkeypatch.setattr(logging.getLogger(library), "handlers", [handler])

    def read():
        said = [*capfd.readouterr(), *(record.getMessage() for record in records)]
        said += [str(warning.message) for warning in recwarn if warning.category is not DeprecationWarning]
        records.clear()
        recwarn.clear()
        return "".join(said)

    return read
