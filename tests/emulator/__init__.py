"""Runs a launch's compiled sm_90 code (PTX) on CPU tensors, and fails on a bad address or a race.

`running` is the way in. `ptx` parses, `threads` holds the registers, `memory` and `races` check every access, and
`arithmetic`, `transfers` and `warps` are the instructions.

The threads of a warp move in lockstep, so a race inside one warp goes unseen. Nothing is known here of time, of
overlap between launches, or of what ptxas makes of the PTX. Approximate instructions are computed exactly.
"""
