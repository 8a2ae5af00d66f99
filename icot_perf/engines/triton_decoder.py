"""A decoder as lists of kernel launches: five a block for one position, and two to pick a token."""

from collections.abc import Callable, Iterable
from operator import methodcaller

import torch
from torch import Tensor

from icot_kernels.advance import advance
from icot_kernels.attend import attend
from icot_kernels.attend_prompt import attend_prompt
from icot_kernels.embed import embed
from icot_kernels.launch import Launch
from icot_kernels.matvec import matvec
from icot_kernels.operands import Linear, normalize
from icot_kernels.protocol import POSITION, STATE_SIZE
from icot_kernels.tiles import SPANS, GpuTiles
from icot_perf.engines.forward import place
from icot_perf.engines.graphs import round_up
from icot_perf.engines.runner import Workload
from icot_perf.engines.triton_prompt import ManyRows, Work
from icot_perf.methods.method import Edit, Prompt
from icot_perf.models.weights import Weights

_RUN = methodcaller("run")


class TritonDecoder:
    def __init__(
        self, weights: Weights, workload: Workload, tiles: GpuTiles, pdl: bool, launch: Callable[[Work], None] = _RUN
    ) -> None:
        """Every launch goes through `launch`, so that they can be listed as well as run."""
        self._launch = launch
        self._weights = weights
        self._banned_id = workload.banned_id
        self._tiles = tiles
        self._pdl = pdl
        self.device = weights.token_table.device
        others = workload.other_eos_ids
        self._other_eos_ids = torch.tensor(others, dtype=torch.int32, device=self.device) if others else None
        self._cache = weights.new_cache(round_up(workload.positions, 16))
        self.cache_bytes = sum(keys.nbytes + values.nbytes for keys, values in self._cache)
        self.state = torch.zeros(STATE_SIZE, dtype=torch.int32, device=self.device)
        self._position = self.state[POSITION : POSITION + 1]
        self.passes = 0
        self._reach = 0  # an upper bound on the filled positions that holds for every prompt of the bucket
        block, head = weights.blocks[0], weights.head
        widths = block.output.outputs, block.qkv.outputs, block.output.weight.shape[1], block.up.outputs, head.outputs
        self._residual, self._qkv, self._mixed, self._inner, self.picked_logits = (
            torch.zeros(width, device=self.device) for width in widths
        )
        self._best = torch.zeros(tiles.matvec(head).programs(head), dtype=torch.int64, device=self.device)
        self._many = ManyRows(
            weights, self.padded(max(workload.prompt_lengths) + max(workload.extra_positions, 0)), tiles, pdl
        )

    def padded(self, length: int) -> int:
        return round_up(length, 16 if length <= 64 else 64)

    def span(self, positions: int) -> int:
        return next(span for span in SPANS if positions <= span)

    def prefill(self, prompt: Prompt, edit: Edit | None = None) -> None:
        weights, self._reach = self._weights, len(prompt.ids)
        self.passes += 1
        residual, tables = self._many.residual[: self._reach], (weights.token_table, weights.position_table)

        def attention(index: int, qkv: Tensor, out: Tensor) -> list[Launch]:
            heads, (keys, values) = weights.blocks[index].attention, self._cache[index]
            tile = self._tiles.attend_prompt(heads, keys.element_size())
            return [attend_prompt(qkv, heads, keys, values, out, prompt.length, tile, pdl=self._pdl)]

        def edit_last(index: int) -> None:
            assert edit is not None
            last = self._position.long()
            residual.index_copy_(0, last, edit(index, residual.index_select(0, last).to(tables[0].dtype)).float())

        self._launch(embed(prompt.ids, prompt.length, *tables, residual, self.state, self._tiles.rows))
        self._run(self._many.launches(len(residual), prompt.length, self._residual, attention, edit and edit_last))

    def append(self, embeddings: Tensor, span: int | None = None) -> None:
        count = len(embeddings)
        positions = self._position + torch.arange(1, count + 1, dtype=torch.int32, device=self.device)
        self._position += count
        self._reach += count
        self.passes += 1
        x, span = place(embeddings, self._weights.position_table, positions), span or self.span(self._reach)
        if count == 1:
            self._residual.copy_(x[0])
            self._run_blocks(span)
            return

        def attention(index: int, qkv: Tensor, out: Tensor) -> list[Launch]:
            """Row by row, and never overlapping: each reads at its start what the one before wrote to the cache."""
            rows = zip(qkv, out, positions[:, None], strict=True)
            return [self._attend(index, *row, span, pdl=False) for row in rows]

        self._many.residual[:count].copy_(x)
        length = torch.full((1,), count, dtype=torch.int32, device=self.device)
        self._run(self._many.launches(count, length, self._residual, attention))

    def rewind(self) -> None:
        self._position.fill_(-1)

    def embed(self, ids: Tensor | int) -> Tensor:
        return self._weights.embed(ids)

    def last_hidden(self) -> Tensor:
        return normalize(self._residual[None], self._weights.head.norm).to(self._weights.token_table.dtype)

    def logits(self) -> Tensor:
        self._launch(self._head())
        return self.picked_logits[None].clone()

    def pick(self, limits: Tensor, outbox: Tensor) -> None:
        tables = self._weights.token_table, self._weights.position_table
        self._launch(self._head())
        self._launch(
            advance(
                self._best,
                self.state,
                limits,
                outbox,
                *tables,
                self._residual,
                pdl=self._pdl,
                other_eos_ids=self._other_eos_ids,
            )
        )

    def step(self, span: int, limits: Tensor, outbox: Tensor) -> None:
        self._run_blocks(span)
        self.pick(limits, outbox)

    def _run_blocks(self, span: int) -> None:
        for index, block in enumerate(self._weights.blocks):
            self._launch(self._project(self._residual, block.qkv, self._qkv))
            self._launch(self._attend(index, self._qkv, self._mixed, self._position, span, self._pdl))
            self._launch(self._project(self._mixed, block.output, self._residual))
            self._launch(self._project(self._residual, block.up, self._inner))
            self._launch(self._project(self._inner, block.down, self._residual))

    def _project(self, x: Tensor, linear: Linear, out: Tensor) -> Launch:
        tile = self._tiles.matvec(linear)
        if out is self._qkv:  # attention reads the position and the old cache rows before its wait
            tile = tile._replace(late_trigger=True)
        return matvec(x, linear, out, tile, pdl=self._pdl, accumulate=out is self._residual)

    def _attend(self, index: int, qkv: Tensor, out: Tensor, position: Tensor, span: int, pdl: bool) -> Launch:
        attention, (keys, values) = self._weights.blocks[index].attention, self._cache[index]
        tile = self._tiles.attend(attention, keys.element_size(), span)
        return attend(qkv, attention, keys, values, out, position, tile, span=span, pdl=pdl)

    def _head(self) -> Launch:
        head, x = self._weights.head, self._residual
        tile = self._tiles.matvec(head)
        return matvec(x, head, self.picked_logits, tile, pdl=self._pdl, best=self._best, banned_id=self._banned_id)

    def _run(self, launches: Iterable[Work]) -> None:
        for launch in launches:
            self._launch(launch)
