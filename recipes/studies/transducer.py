"""Falsify the digit machine, and recount its ledger. Nothing is trained."""

from pathlib import Path

from digit_machine import WIDTH, State, exact_machine
from falsifier import CHECKS, STORED_BYTES, TABLES, interpret, programs, registers, with_integers
from study import command, markdown, publish
from torch import nn

BASE, LIMIT = 125_081_664, 150_000_000
COMPILER = 300_493  # with the 400 x 20 table; the note gives no shapes for it


def ledger() -> dict[str, dict[str, int | None]]:
    """Each line as the note gives it, and as counted here from modules and registers."""
    writer = nn.Sequential(nn.Linear(13, 64), nn.GELU(), nn.Linear(64, 13))
    parts = {
        "Boundary head": (771, [nn.Linear(256, 3)]),
        "Digit key": (32_768, [nn.Linear(256, 128, bias=False)]),
        "Two slot queries": (32_768, [nn.Linear(128, 128, bias=False) for _ in range(2)]),
        "Two event queries": (65_536, [nn.Linear(256, 128, bias=False) for _ in range(2)]),
        "Serializer": (1_741, [writer]),
    }
    lines = {
        name: (stated, sum(weight.numel() for weight in nn.ModuleList(modules).parameters()))
        for name, (stated, modules) in parts.items()
    }
    added = COMPILER + sum(counted for _, counted in lines.values())
    products = (WIDTH + 1) * sum(layer.weight.numel() for layer in writer[::2])
    lines |= {
        "Compiler and table": (COMPILER, None),
        "Added parameters, with the compiler as given": (434_077, added),
        f"With the base as given; the limit is {LIMIT:,}": (125_515_741, BASE + added),
        "Stored bytes": (STORED_BYTES, sum(registers(State()).values())),
        "The serializer's multiply-adds": (28_288, products),
    }
    return {name: {"note": stated, "counted": counted} for name, (stated, counted) in lines.items()}


def main(out: Path, seeded_programs: int = 2000) -> None:
    """Write transducer.json and its table to the folder OUT."""
    machine = exact_machine()
    cases = {f"{n}. {check.__doc__}": list(check(machine)) for n, check in enumerate(CHECKS, 1)}
    for case in programs(seeded_programs):
        answer = interpret(*case, with_integers)
        name = "Valid programs give Python's integer" if answer else "Invalid ones give no output"
        cases.setdefault(name, []).append(machine.run(*case) == answer)
    checks = {name: {"cases": len(ok), "failed": ok.count(False)} for name, ok in cases.items()}
    results = {"checks": checks, "ledger": ledger()}
    rows = [[[name, *line.values()] for name, line in part.items()] for part in results.values()]
    tables = markdown(["Check", "Cases", "Failed"], rows[0])
    tables += markdown(["Ledger", "The note", "Recounted"], rows[1], "not recounted")
    # An entry is a flag, and four bits for a digit or for no token.
    bits = {name: 5 * len(getattr(machine, name)) for name in TABLES}
    stored = {"register_bytes": registers(State()), "table_bits": bits}
    publish(out / "transducer.json", results | stored, tables)


if __name__ == "__main__":
    command(main)
