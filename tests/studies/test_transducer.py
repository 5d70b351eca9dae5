"""The digit machine, and a machine that is broken in the matching way for each of its checks."""

from dataclasses import replace
from itertools import product

import pytest

from test_studies import study  # isort: skip

import falsifier
import transducer
from digit_machine import ADD, DIGITS, HALT, LOAD, SUB, WIDTH, Machine, exact_machine, point

import babel_lens as bl

EXACT = exact_machine()


class DropsAFarCarry(Machine):
    def cell(self, place, operation, left, right, carry):
        return super().cell(place, operation, left, right, carry and place != 63)


class KnowsFourPlaces(Machine):
    def cell(self, place, *context):
        return super().cell(place, *context) if place < 4 else (DIGITS[0], False)


class AssumesTwoDigits(Machine):
    def cycle(self, state, source):
        state.starts[state.counter] = state.ends[state.counter] - 1
        super().cycle(state, source)


class SkipsTheLastCarry(Machine):
    def serialize(self, state):
        state.accumulator[WIDTH] = DIGITS[0]
        return super().serialize(state)


class StopsEarly(Machine):
    def cycle(self, state, source):
        if not state.halted:
            super().cycle(state, source)


class HasAHiddenRegister(Machine):
    def cycle(self, state, source):
        state.scratch = state.carry
        super().cycle(state, source)


class Parses(Machine):
    def serialize(self, state):
        return str(int(bytes(state.accumulator)[::-1])).encode()


class Calculates(Machine):
    def cell(self, place, operation, left, right, carry):
        total = left - 48 + (right - 48 + carry) * (1 if operation == ADD else -1)
        return 48 + total % 10, not 0 <= total <= 9


class PeeksAtZeros(Machine):
    def cell(self, place, operation, left, right, carry):
        if right == 48 and not carry:
            return left, False
        return super().cell(place, operation, left, right, carry)


class ComparesWithNine(Machine):
    def cell(self, place, *context):
        digit, carry = super().cell(place, *context)
        return digit if digit <= 57 else self.digits[0], carry


def broken(kind):
    return kind(EXACT.table, EXACT.serializer)


@pytest.mark.parametrize(
    ("check", "machine"),
    [
        ("contexts", replace(EXACT, table=dict(list(EXACT.table.items())[1:]))),
        ("widths", broken(DropsAFarCarry)),
        ("places", broken(KnowsFourPlaces)),
        ("pointers", broken(AssumesTwoDigits)),
        ("serializer", broken(SkipsTheLastCarry)),
        ("costs", broken(StopsEarly)),
        ("costs", broken(HasAHiddenRegister)),
        ("blindness", broken(Parses)),
        ("blindness", broken(Calculates)),
        ("blindness", broken(ComparesWithNine)),
        ("mealy", broken(PeeksAtZeros)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_each_check_fails_on_its_broken_machine(check, machine):
    assert not all(getattr(falsifier, check)(machine))


@pytest.mark.parametrize("kind", [StopsEarly, Parses, Calculates, PeeksAtZeros, ComparesWithNine])
def test_some_of_those_machines_give_only_right_answers(kind):
    assert all(broken(kind).run(*case) == EXACT.run(*case) for case in falsifier.programs(30))


def test_any_one_changed_entry_is_caught():
    for name, check, outputs in [
        ("table", falsifier.contexts, DIGITS),
        ("serializer", falsifier.serializer, b"\0" + DIGITS),
    ]:
        table = getattr(EXACT, name)
        for context, entry in product(table, product(outputs, (False, True))):
            if entry != table[context]:
                assert not all(check(replace(EXACT, **{name: table | {context: entry}})))


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        (b"= 120, + 007, - 27", b"100"),
        (b"= 5 - 5", b"0"),
        (b"", b"0"),
        (b"= 9999999999999999 + 1", b"10000000000000000"),
        (b"= 9999999999999999 + 1 - 1", None),
        (b"= 5 - 6 = 1", None),
        (b"= 00000000000000001", None),
    ],
)
def test_the_edges(source, answer):
    assert EXACT.run(source, point(source)) == answer


def test_halts_letters_and_bad_programs():
    assert EXACT.run(b"4x", [(LOAD, 0, 0), (HALT, 0, 0), (SUB, 0, 1)]) == b"4"
    assert EXACT.run(b"4x", [(LOAD, 0, 1)]) is None
    for program, message in [([(ADD, 0, 0)] * 9, "at most"), ([(ADD, 0, 2)], "Instruction 0")]:
        with pytest.raises(bl.BabelError, match=message):
            EXACT.run(b"42", program)


def test_the_study_passes_the_exact_machine_and_recounts_the_ledger(tmp_path):
    transducer.main(tmp_path, seeded_programs=200)
    results = study.read(tmp_path / "transducer.json")["results"]
    checks, ledger = results["checks"].values(), results["ledger"]
    assert len(checks) == 10 and all(c["cases"] >= 12 and not c["failed"] for c in checks)
    assert ledger.pop("Compiler and table")["counted"] is None
    assert all(line["note"] == line["counted"] for line in ledger.values())
    assert {434_077, 67} < {line["counted"] for line in ledger.values()}
    assert "300493 | not recounted" in (tmp_path / "transducer.md").read_text()
