import sys

from tests.pretend_card import python

sys.exit(python(*sys.argv[1:]).returncode)
