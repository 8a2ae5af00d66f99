"""Compiles launches in a child process: one that interprets Triton, as the tests' own does, cannot compile it."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch

from icot_kernels.machine_code import binary_for, compile_for
from tests.kernels.planting import module_at


class Compiled(NamedTuple):
    ptx: str
    parameters: tuple[str, ...]  # the arguments that are not compiled in, in the order of the PTX's parameters
    shared_bytes: int


@dataclass(frozen=True)
class _Pointer:
    """All that Triton asks of a tensor when it compiles."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment


def compile_ptx(launch):
    """For sm_90."""
    return _child().submit(_ptx, _packed(launch)).result()


def compile_machine_code(launch, capability):
    return _child().submit(_machine_code, _packed(launch), capability).result()


@cache
def _child():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        pool.submit(int).result()  # the first task starts the process
    return pool


def _packed(launch):
    """The launch with its kernel named and its tensors described, so that it can be sent."""
    function = launch.kernel.fn
    arguments = {
        name: _Pointer(value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value
        for name, value in launch.arguments.items()
    }
    kernel = function.__module__, function.__code__.co_filename, function.__name__
    return replace(launch, kernel=kernel, arguments=arguments)


def _unpacked(launch):
    module, path, name = launch.kernel
    is_shipped = module.startswith("icot_kernels.")
    return replace(launch, kernel=getattr(importlib.import_module(module) if is_shipped else module_at(path), name))


def _ptx(launch):
    binary = binary_for(_unpacked(launch), 90)
    parameters = tuple(name for name, kind in binary.src.signature.items() if kind != "constexpr")
    return Compiled(binary.asm["ptx"], parameters, binary.metadata.shared)


def _machine_code(launch, capability):
    return compile_for(_unpacked(launch), capability)
