"""A decoder as lists of kernel launches: five a block, and two to pick a token."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from icot_kernels.advance import advance
from icot_kernels.attend import attend
from icot_kernels.attend_prompt import attend_prompt
from icot_kernels.embed import embed
from icot_kernels.launch import Launch
from icot_kernels.matmul import matmul
from icot_kernels.matvec import matvec
from icot_kernels.operands import Linear, normalize
from icot_kernels.protocol import POSITION, STATE_SIZE
from icot_kernels.tiles import GpuTiles
from icot_perf.engines.forward import place
from icot_perf.engines.graphs import round_up
from icot_perf.engines.runner import Job
from icot_perf.methods.method import Edit, Prompt
from icot_perf.models.weights import Weights


class _Activations(NamedTuple):
    """Float32 buffers that every block reuses."""

    residual: Tensor
    qkv: Tensor
    mixed: Tensor
    inner: Tensor


class TritonDecoder:
    def __init__(
        self, weights: Weights, job: Job, tiles: GpuTiles, pdl: bool, launch: Callable[[Launch], None] = Launch.run
    ) -> None:
        """Every launch goes through `launch`, so that they can be listed as well as run."""
        self._launch = launch
        self._weights = weights
        self._banned_id = job.banned_id
        self._tiles = tiles
        self._pdl = pdl
        self._device = weights.token_table.device
        self._cache = weights.new_cache(round_up(job.positions, 16))
        self._state = torch.zeros(STATE_SIZE, dtype=torch.int32, device=self._device)
        self._position = self._state[POSITION : POSITION + 1]
        self._one = self._activations()
        self._many = self._activations(self.padded(max(job.prompt_lengths) + max(job.extra_positions, 0)))
        self.picked_logits = torch.zeros(weights.head.outputs, device=self._device)
        self._best = torch.zeros(
            tiles.matvec(weights.head).programs(weights.head), dtype=torch.int64, device=self._device
        )
        self._blocks = [launch for index in range(len(weights.blocks)) for launch in self._block_on_one(index)]

    def padded(self, length: int) -> int:
        return round_up(length, 16 if length <= 64 else 64)

    def span(self, positions: int) -> int:
        return 0  # the kernel reads the position, so one step serves them all

    def prefill(self, prompt: Prompt, edit: Edit | None = None) -> None:
        weights = self._weights
        rows = _Activations(*(buffer[: len(prompt.ids)] for buffer in self._many))
        tables = weights.token_table, weights.position_table
        self._launch(embed(prompt.ids, prompt.length, *tables, rows.residual, self._state, self._tiles.embed_rows))
        for index, (block, cache) in enumerate(zip(weights.blocks, self._cache, strict=True)):
            if edit is not None:
                last = self._position.long()
                edited = edit(index, rows.residual.index_select(0, last).to(weights.token_table.dtype))
                rows.residual.index_copy_(0, last, edited.float())
            tile = self._tiles.attend_prompt(block.attention, cache[0].element_size())
            attention = attend_prompt(rows.qkv, block.attention, *cache, rows.mixed, prompt.length, tile, pdl=self._pdl)
            self._run(self._block_on_many(index, rows, prompt.length, [attention]))

    def append(self, embeddings: Tensor) -> None:
        count = len(embeddings)
        positions = self._position + torch.arange(1, count + 1, dtype=torch.int32, device=self._device)
        self._position += count
        x = place(embeddings, self._weights.position_table, positions)
        if count == 1:
            self._one.residual.copy_(x[0])
            self._run(self._blocks)
            return
        rows = _Activations(*(buffer[:count] for buffer in self._many))
        rows.residual.copy_(x)
        length = torch.full((1,), count, dtype=torch.int32, device=self._device)
        for index in range(len(self._weights.blocks)):
            # Row by row, and never overlapping: each reads at its start what the one before wrote to the cache.
            attention = [
                self._attend(index, rows.qkv[row], rows.mixed[row], positions[row : row + 1], pdl=False)
                for row in range(count)
            ]
            self._run(self._block_on_many(index, rows, length, attention))

    def embed(self, ids: Tensor | int) -> Tensor:
        return self._weights.embed(ids)

    def last_hidden(self) -> Tensor:
        return normalize(self._one.residual[None], self._weights.head.norm).to(self._weights.token_table.dtype)

    def logits(self) -> Tensor:
        self._launch(self._head())
        return self.picked_logits[None].clone()

    def pick(self, limits: Tensor, outbox: Tensor) -> None:
        tables = self._weights.token_table, self._weights.position_table
        self._run(
            [self._head(), advance(self._best, self._state, limits, outbox, *tables, self._one.residual, pdl=self._pdl)]
        )

    def step(self, span: int, limits: Tensor, outbox: Tensor) -> None:
        self._run(self._blocks)
        self.pick(limits, outbox)

    def _activations(self, *rows: int) -> _Activations:
        block = self._weights.blocks[0]
        widths = block.output.outputs, block.qkv.outputs, block.output.weight.shape[1], block.up.outputs
        return _Activations(*(torch.zeros(*rows, width, device=self._device) for width in widths))

    def _block_on_one(self, index: int) -> list[Launch]:
        block, one = self._weights.blocks[index], self._one

        def project(x: Tensor, linear: Linear, out: Tensor) -> Launch:
            tile = self._tiles.matvec(linear)
            if out is one.qkv:  # attention reads the position and the old cache rows before its wait
                tile = tile._replace(late_trigger=True)
            return matvec(x, linear, out, tile, pdl=self._pdl, accumulate=out is one.residual)

        return [
            project(one.residual, block.qkv, one.qkv),
            self._attend(index, one.qkv, one.mixed, self._position, self._pdl),
            project(one.mixed, block.output, one.residual),
            project(one.residual, block.up, one.inner),
            project(one.inner, block.down, one.residual),
        ]

    def _block_on_many(self, index: int, rows: _Activations, length: Tensor, attention: list[Launch]) -> list[Launch]:
        """The last block also leaves its last row where the head and the next step look for it."""
        block = self._weights.blocks[index]

        def project(x: Tensor, linear: Linear, out: Tensor, last_row: Tensor | None = None) -> Launch:
            tile = self._tiles.matmul(linear, len(x))
            return matmul(
                x, linear, out, length, tile, pdl=self._pdl, accumulate=out is rows.residual, last_row=last_row
            )

        is_last = index == len(self._weights.blocks) - 1
        return [
            project(rows.residual, block.qkv, rows.qkv),
            *attention,
            project(rows.mixed, block.output, rows.residual),
            project(rows.residual, block.up, rows.inner),
            project(rows.inner, block.down, rows.residual, self._one.residual if is_last else None),
        ]

    def _attend(self, index: int, qkv: Tensor, out: Tensor, position: Tensor, pdl: bool) -> Launch:
        attention, (keys, values) = self._weights.blocks[index].attention, self._cache[index]
        tile = self._tiles.attend(attention, keys.element_size())
        return attend(qkv, attention, keys, values, out, position, tile, pdl=pdl)

    def _head(self) -> Launch:
        head, x = self._weights.head, self._one.residual
        tile = self._tiles.matvec(head)
        return matvec(x, head, self.picked_logits, tile, pdl=self._pdl, best=self._best, banned_id=self._banned_id)

    def _run(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self._launch(launch)
