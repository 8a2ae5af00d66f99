"""Python imports this as it starts, if its folder is on the path."""

from tests.pretend_card.install import install

install()
