"""The integers through which the host and a decoder on the device talk. Importing this needs no Triton."""

# A decoder's state.
POSITION, GENERATED, EOS_SEEN, DONE = range(4)
STATE_SIZE = 4

# The limits of one call. An EOS_COUNT of 0 is never reached.
MAX_NEW_TOKENS, EOS_ID, EOS_COUNT = range(3)
LIMITS_SIZE = 3

# Word i of the outbox is 2 × token i, plus 1 if it is the last. One word cannot be seen half written.
EMPTY, NOT_A_NUMBER = -1, -2
