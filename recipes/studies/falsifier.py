"""Eight checks of a digit machine. Each yields one truth value for each case that it tries."""

import ast
import inspect
import random
import textwrap
from collections.abc import Callable, Iterator, Mapping
from ctypes import sizeof
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import MagicMock

from digit_machine import ADD, DIGITS, HALT, LOAD, SUB, WIDTH, Machine, Program, State, point

Cases = Iterator[bool]
Cell = Callable[[int, int, int, int, bool], tuple[int, bool]]

SIGNS = {ADD: 1, SUB: -1}
CONTEXTS = set(product(SIGNS, DIGITS, DIGITS, (False, True)))
WIDEST, SEEN_PLACES, STORED_BYTES = 64, 4, 67
TABLES, RUN_TIME = ("table", "serializer"), ("execute", "cycle", "cell", "serialize")
MECHANICS = "range", "product", "bytes", "bytearray", "append", "super"  # what they may call
SHIFTS = "state.cursor -= 1", "WIDTH - 1"  # the only arithmetic, and it is on addresses


def programs(count: int) -> Iterator[tuple[bytes, Program]]:
    """Seeded, with long carries, zero padding, early halts and every way of being invalid."""
    rng = random.Random(0)
    for _ in range(count):
        source, program = b"", []
        opcodes = rng.choices([ADD, SUB, LOAD, HALT], [9, 5, 1, 1], k=rng.randrange(8))
        for opcode in [LOAD, *opcodes]:
            alphabet = rng.choices([DIGITS, b"09", b"9", DIGITS + b"x"], [20, 5, 5, 1])[0]
            width = rng.choices([rng.randint(1, WIDTH), WIDTH, WIDTH + 1], [40, 9, 1])[0]
            program.append((opcode, len(source), len(source) + width - 1))
            source += bytes(rng.choices(alphabet, k=width)) + b" "
        yield source, program


def interpret(source: bytes, program: Program, add: Callable[[int, int, int], int]) -> bytes | None:
    """What a program means, given a way to add and subtract whole numbers."""
    total = 0
    for opcode, first, last in program:
        if opcode == HALT:
            break
        span, total = source[first : last + 1], 0 if opcode == LOAD else total
        if not span.isdigit() or len(span) > WIDTH or total >= 10**WIDTH:
            return None
        total = add(SUB if opcode == SUB else ADD, total, int(span))
        if total < 0:
            return None
    return b"%d" % total


def with_integers(operation: int, left: int, right: int) -> int:
    return left + SIGNS[operation] * right


def ripple(cell: Cell, width: int, operation: int, left: int, right: int) -> int:
    """One cell for each place, from the least significant. A last borrow makes it negative."""
    total, carry = 0, False
    tapes = [reversed(b"%0*d" % (width, number)) for number in (left, right)]
    for place, pair in enumerate(zip(*tapes, strict=True)):
        digit, carry = cell(place, operation, *pair, carry)
        total += DIGITS.index(digit) * 10**place
    return total + SIGNS[operation] * carry * 10**width


def conserves(context: tuple[int, int, int, bool], entry: tuple[int, bool]) -> bool:
    """left ± (right + carry in) = digit ± 10 * carry out, which has one solution."""
    (operation, left, right, carry), (digit, out) = context, entry
    left, right, digit = map(DIGITS.find, (left, right, digit))
    return digit >= 0 and left + SIGNS[operation] * (right + carry - 10 * out) == digit


def contexts(machine: Machine) -> Cases:
    """The table has the 400 contexts, each with the right entry"""
    for context in CONTEXTS.union(machine.table):
        listed = context in CONTEXTS and context in machine.table
        yield listed and conserves(context, machine.table[context])


def widths(machine: Machine) -> Cases:
    """The table is exact at widths 1 to 64"""
    # Induction: no places make no error, and one more place adds none if its cell conserves value.
    for place, context in product(range(WIDEST), CONTEXTS):
        yield conserves(context, machine.cell(place, *context))
    rng = random.Random(0)
    for width in range(1, WIDEST + 1):  # replay: all numbers of one or two digits, then a few
        top = 10**width
        numbers = range(top) if width <= 2 else [0, 1, top - 1, *map(rng.randrange, [top] * 2)]
        for case in product(SIGNS, numbers, numbers):
            yield ripple(machine.cell, width, *case) == with_integers(*case)


def places(machine: Machine) -> Cases:
    """A table for each place fails at the first unseen place, and the machine does not"""
    seen = {(p, *c): machine.cell(p, *c) for p, c in product(range(SEEN_PLACES), CONTEXTS)}

    def by_place(*key: int) -> tuple[int, bool]:
        return seen.get(key, (DIGITS[0], False))

    for width, left, right in product(range(1, SEEN_PLACES + 2), range(1, 10), range(1, 10)):
        case = ADD, left * 10 ** (width - 1), right * 10 ** (width - 1)
        theirs, ours = (ripple(cell, width, *case) for cell in (by_place, machine.cell))
        yield ours == with_integers(*case) and (theirs == ours) == (width <= SEEN_PLACES)


def pointers(machine: Machine) -> Cases:
    """Pointers follow renamed entities, replaced numbers, neutral tokens and zero padding"""
    names, fillers = (b"Al", b"Wilhelmina"), (b" ", b" as of today ")
    numbers = (b"7", b"5", b"9"), (b"1000", b"23", b"4"), (b"0042", b"99999", b"00100")
    for name, filler, chosen in product(names, fillers, numbers):
        source, expected = b"", []
        for opcode, number in zip((LOAD, ADD, SUB), chosen, strict=True):
            source += b"%s %c%s" % (name, opcode, filler)
            expected.append((opcode, len(source), len(source) + len(number) - 1))
            source += number + filler
        has, gains, loses = map(int, chosen)
        answer = b"%d" % (has + gains - loses)
        yield point(source) == expected and machine.run(source, expected) == answer


def serializer(machine: Machine) -> Cases:
    """The serializer is exact on its 40 contexts, and on every tape of up to 4 digits"""
    for seen, digit, last in product((False, True), DIGITS, (False, True)):
        written = (b"1" * seen + b"%c" % digit).lstrip(b"0")
        token = written[-1] if written else DIGITS[0] * last
        yield machine.serializer.get((seen, digit, last)) == (token, bool(written))
    for number, shift in product(range(10**4), (0, WIDTH - 3)):  # at either end of the accumulator
        tape = b"%0*d" % (WIDTH + 1, number * 10**shift)
        yield machine.serialize(State(accumulator=(*tape[::-1],))) == b"%d" % int(tape)


def registers(state: State) -> dict[str, int]:
    """Bytes, by register."""
    return {name: sizeof(kind) for name, kind in state._fields_}


def costs(machine: Machine) -> Cases:
    """A run stores 67 bytes, keeps nothing, and makes 128 and 17 lookups in the two tables"""
    for source, program in programs(20):
        tables = {name: MagicMock() for name in TABLES}
        for name, counted in tables.items():
            counted.__getitem__.side_effect = getattr(machine, name).__getitem__
        watched, state = replace(machine, **tables), machine.loaded(source, program)
        before = dict(vars(watched))
        watched.execute(state, source)
        lookups = [counted.__getitem__.call_count for counted in tables.values()]
        stored = sum(registers(state).values()) == STORED_BYTES and not vars(state)
        yield lookups == [128, WIDTH + 1] and stored and vars(watched) == before


def audit(machine: Machine) -> Cases:
    """Read the source of a cycle and all around it, for calls and for arithmetic."""
    for cls, name in product(type(machine).__mro__, RUN_TIME):
        source = textwrap.dedent(inspect.getsource(vars(cls)[name])) if name in vars(cls) else ""
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call):
                yield ast.unparse(node.func).rpartition(".")[2] in {*MECHANICS, *RUN_TIME}
            elif isinstance(node, ast.BinOp | ast.AugAssign | ast.While):
                is_mask = isinstance(getattr(node, "op", None), ast.BitOr)
                yield is_mask or ast.unparse(node) in SHIFTS


def blindness(machine: Machine) -> Cases:
    """No run parses a number, or calls arithmetic, repair, search or a checker"""
    yield from audit(machine)
    # Mechanics that never look at a digit's value work as well when the digits have other tokens.
    letters = bytes.maketrans(DIGITS, b"QWERTYUIOP")

    def renamed(table: Mapping) -> dict:
        return {(*(letters[x] for x in k),): (letters[v[0]], v[1]) for k, v in table.items()}

    tables = {name: renamed(getattr(machine, name)) for name in TABLES}
    other = replace(machine, **tables, digits=DIGITS.translate(letters))
    for source, program in programs(50):
        written = machine.run(source, program)
        expected = written and written.translate(letters)
        yield other.run(source.translate(letters), program) == expected


def mealy(machine: Machine) -> Cases:
    """It equals a Mealy transducer whose state is the carry, unrolled, whatever the table holds"""
    rng = random.Random(0)
    scrambled = {c: (rng.choice(DIGITS), machine.table[c][1]) for c in CONTEXTS}
    for table, case in product((machine.table, scrambled), programs(100)):
        unrolled = partial(ripple, lambda place, *context, table=table: table[context], WIDTH)
        yield replace(machine, table=table).run(*case) == interpret(*case, unrolled)


CHECKS = contexts, widths, places, pointers, serializer, costs, blindness, mealy
