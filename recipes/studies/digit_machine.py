"""A machine that adds and subtracts by looking digits up in tables. A token is one byte.

Only the tables know what a digit is worth. The mechanics gather, shift and mask.
"""

import re
from collections.abc import Mapping, Sequence
from ctypes import Structure, c_bool, c_int16, c_uint8
from dataclasses import dataclass
from itertools import product

import babel_lens as bl

HALT, LOAD, ADD, SUB = b".=+-"
DIGITS = b"0123456789"
SOURCE, INSTRUCTIONS, WIDTH = 256, 8, 16

Program = Sequence[tuple[int, int, int]]  # an opcode, and its number's first and last token
Table = Mapping[tuple[int, int, int, bool], tuple[int, bool]]
Serializer = Mapping[tuple[bool, int, bool], tuple[int, bool]]


class State(Structure):
    """All that the machine stores."""

    _fields_ = (
        ("opcodes", c_uint8 * INSTRUCTIONS),
        *((name, c_int16 * INSTRUCTIONS) for name in ("starts", "ends")),
        *((name, c_uint8) for name in ("counter", "phase")),
        ("cursor", c_int16),
        *((name, c_bool) for name in ("carry", "halted", "invalid")),
        ("accumulator", c_uint8 * (WIDTH + 1)),  # least significant first, then the last carry
        *((name, c_uint8) for name in ("slot", "token", "seen")),  # the serializer's
    )


@dataclass
class Machine:
    table: Table  # (operation, left digit, right digit, carry) -> (digit, carry)
    serializer: Serializer  # (seen a nonzero, digit, at the last slot) -> (token or 0, seen)
    digits: bytes = DIGITS

    def cell(
        self, place: int, operation: int, left: int, right: int, carry: bool
    ) -> tuple[int, bool]:
        """Every place shares the one table."""
        return self.table[operation, left, right, carry]

    def cycle(self, state: State, source: bytes) -> None:
        opcode, start = state.opcodes[state.counter], state.starts[state.counter]
        operation, zero = SUB if opcode == SUB else ADD, self.digits[0]
        if state.phase == 0:
            state.halted |= opcode == HALT
            # A sum that spilled into the last slot can be written out, but not added to.
            state.invalid |= state.carry and opcode in (ADD, SUB) and not state.halted
            state.cursor, state.carry = state.ends[state.counter], False
        token = source[state.cursor] if state.cursor >= start and not state.halted else zero
        state.invalid |= token not in self.digits
        left = zero if opcode == LOAD else state.accumulator[state.phase]
        right = token if token in self.digits else zero
        digit, carry = self.cell(state.phase, operation, left, right, state.carry)
        state.cursor -= 1
        if not state.halted:
            state.accumulator[state.phase], state.carry = digit, carry
            state.accumulator[WIDTH] = self.digits[carry]
            borrowed, too_wide = carry and opcode == SUB, state.cursor >= start
            state.invalid |= state.phase == WIDTH - 1 and (borrowed or too_wide)

    def serialize(self, state: State) -> bytes:
        written = bytearray()
        for state.slot in range(WIDTH, -1, -1):
            context = state.seen, state.accumulator[state.slot], state.slot == 0
            state.token, state.seen = self.serializer[context]
            if state.token:
                written.append(state.token)
        return bytes(written)

    def execute(self, state: State, source: bytes) -> bytes | None:
        for state.counter, state.phase in product(range(INSTRUCTIONS), range(WIDTH)):
            self.cycle(state, source)
        written = self.serialize(state)
        return None if state.invalid else written

    def loaded(self, source: bytes, program: Program) -> State:
        """The state before the first cycle. Unused instructions are HALT."""
        if len(source) > SOURCE or len(program) > INSTRUCTIONS:
            raise bl.BabelError(f"Give at most {SOURCE} tokens and {INSTRUCTIONS} instructions.")
        state = State(opcodes=(HALT,) * INSTRUCTIONS, accumulator=(self.digits[0],) * (WIDTH + 1))
        for n, (opcode, first, last) in enumerate(program):
            well_formed = opcode in (LOAD, ADD, SUB) and 0 <= first <= last < len(source)
            if opcode != HALT and not well_formed:
                raise bl.BabelError(f"Instruction {n} needs an opcode, and a span in the source.")
            state.opcodes[n], state.starts[n], state.ends[n] = opcode, first, last
        return state

    def run(self, source: bytes, program: Program) -> bytes | None:
        """The result's digits, or None if the program is invalid."""
        return self.execute(self.loaded(source, program), source)


def exact_machine() -> Machine:
    """The tables are filled with Python's arithmetic, once, before any run."""
    table = {}
    for operation, left, right, carry in product((ADD, SUB), range(10), range(10), (False, True)):
        total = left + right + carry if operation == ADD else left - right - carry
        context = operation, DIGITS[left], DIGITS[right], carry
        table[context] = DIGITS[total % 10], not 0 <= total <= 9
    serializer = {}
    for seen, digit, last in product((False, True), DIGITS, (False, True)):
        nonzero = seen or digit != DIGITS[0]
        serializer[seen, digit, last] = digit if nonzero or last else 0, nonzero
    return Machine(table, serializer)


def point(source: bytes) -> Program:
    """A rule in place of the note's learned compiler: a sign points at the next run of digits."""
    found = re.finditer(rb"([=+-])\D*(\d+)", source)
    return [(match[1][0], match.start(2), match.end(2) - 1) for match in found]
