"""A prompt's product left to cuBLAS, and the kernel that then adds the bias and the activation."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.launch import Launch
from icot_kernels.operands import Linear
from icot_kernels.pieces import activate, round_to


@dataclass(frozen=True, eq=False)
class LibraryProduct:
    """out[row, N] = x[row, K] · weight[N, K]ᵀ, summed and stored in float32. It stands in a list of launches."""

    x: Tensor
    weight: Tensor
    out: Tensor

    def run(self) -> None:
        if self.x.is_cuda and self.x.dtype != torch.float32:
            torch.mm(self.x, self.weight.T, torch.float32, out=self.out)
        else:  # a CPU has no product from 16 bits to 32
            torch.mm(self.x.float(), self.weight.float().T, out=self.out)


@triton.jit
def finish_product_kernel(
    product: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[row, N] = activation(product[row] + bias), as `operands.finish`. A program owns BLOCK outputs of one row."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = outputs < N
    product += row * (2 * N if GATED else N)
    y = tl.load(product + outputs, mask=inside, other=0.0)
    if bias is not None:
        y += tl.load(bias + outputs, mask=inside, other=0.0).to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        up = tl.load(product + N + outputs, mask=inside, other=0.0)
        if bias is not None:
            up += tl.load(bias + N + outputs, mask=inside, other=0.0).to(tl.float32)
        y *= up
    tl.store(out + row * N + outputs, round_to(y, out.dtype.element_ty), mask=inside)


def finish_product(product: Tensor, linear: Linear, out: Tensor, *, pdl: bool) -> Launch:
    block = 1024
    arguments = {
        "product": product,
        "out": out,
        "bias": linear.bias,
        "N": linear.outputs,
        "ACTIVATION": linear.activation,
        "GATED": linear.gated,
        "BLOCK": block,
    }
    return Launch(finish_product_kernel, (len(product), triton.cdiv(linear.outputs, block)), arguments, 4, pdl)
