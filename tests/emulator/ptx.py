"""A kernel's PTX as a list of instructions, and the table that says which function carries out which opcode."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from tests.emulator.errors import Unsupported

_MEANINGS = {}
_BLOCK_OR_LABEL = re.compile(r"[{}]\s*|(?P<label>[\w$]+):(?:\s+|$)")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    text: str
    guard: str | None  # a predicate, which "!" negates
    opcode: str
    operands: tuple  # each a name, a literal, an "[address]", or a tuple of several names


class Code(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


def instruction(pattern):
    """Registers the function for the opcodes that match in full, so that an unknown modifier is never ignored.

    It is called with the threads, the operands, and the pattern's named groups as keywords.
    """

    def register(function):
        _MEANINGS[re.compile(pattern)] = function
        return function

    return register


@cache
def meaning(opcode) -> Callable:
    for pattern, function in _MEANINGS.items():
        if match := pattern.fullmatch(opcode):
            return partial(function, **match.groupdict())
    raise Unsupported(f"{opcode} is an unknown instruction. Add it to tests/emulator.")


@cache
def parse(ptx) -> Code:
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.MULTILINE)
    body = text.partition(".entry")[2].partition("{")[2].partition(".section")[0]
    code = Code([], {})
    for statement in map(str.strip, body.split(";")):
        while prefix := _BLOCK_OR_LABEL.match(statement):
            if prefix["label"]:
                code.labels[prefix["label"]] = len(code.instructions)
            statement = statement[prefix.end() :]
        if statement and not statement.startswith("."):  # a declaration
            parts = _STATEMENT.fullmatch(statement)
            operands = tuple(map(_operand, _OPERAND.findall(parts["operands"])))
            code.instructions.append(
                Instruction(" ".join(statement.split()), parts["guard"], parts["opcode"], operands)
            )
    return code


def _operand(text):
    names = tuple("".join(text.strip("{}").split()).split(","))
    return names if len(names) > 1 else names[0]


def as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)
