"""Triton kernels for batch-1 decoding. Each operation's file holds its kernel, its launcher and a torch reference.

Three rules hold for all of them, and tests check each:

- Activations and sums are float32; weights and the KV cache have the model's dtype. No float is added atomically,
  so results repeat bit for bit.
- Under programmatic dependent launch (PDL) a kernel starts while earlier ones still run. Every path waits once,
  never inside a loop, and stores nothing before that.
- Only a load that carries an eviction hint may come before the wait. The hint survives into the machine code, where
  it shows that the compiler has moved no other load up.

A scalar condition is never part of a block's mask: Triton 3.9's interpreter gives that the wrong type.

Nothing here is public API.
"""
