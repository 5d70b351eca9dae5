"""Whether tracing GPT-2 gives the published circuits, which only this script knows.

The indirect object is from Wang et al. (2022), and greater-than from Hanna et al. (2023).
"""

import suite

import babel_lens as bl

INDIRECT = {
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
    "induction": "5.5 5.8 5.9 6.9",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "name mover": "9.6 9.9 10.0",
    "backup name mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "negative name mover": "10.7 11.10",
}
INDIRECT_EDGES = [
    ("previous token", "induction", "k"),
    ("duplicate token", "induction", "q"),
    ("duplicate token", "S-inhibition", "v"),
    ("induction", "S-inhibition", "v"),
    ("S-inhibition", "name mover", "q"),
    ("S-inhibition", "backup name mover", "q"),
    ("S-inhibition", "negative name mover", "q"),
]
GREATER = {"heads": "5.1 5.5 6.9 7.10 8.8 8.11 9.1", "MLPs": "8 9 10 11"}
# A previous-token head acts at the first mention, so only a baseline that changes it shows one.
BASELINES = {
    "the other name repeated": "When {name1} and {name2} went to the {place1}, <{name2}|{name1}>",
    "the first mention changed": "When {name1} and <{name2}|{name3}> went to the {place1}, {name2}",
}
NOUNS = ["war", "voyage", "reign", "siege", "feud", "drought", "trial", "dynasty"]


def greater_than():
    def pair(noun, year):
        prompts = (f"The {noun} lasted from the year 17{y:02} to the year 17" for y in (year, 1))
        years = [f"{y:02}" for y in range(100)]
        return *prompts, years[year + 1 :], years[: year + 1]

    return bl.Pairs(map(pair, NOUNS, range(23, 80, 8)))


def compare(circuit, classes, edges):
    print(circuit)
    kinds = {name: kind for kind, names in classes.items() for name in names.split()}
    names = list(dict.fromkeys(node.name.split()[1] for node in circuit.top(50)))
    for kind, published in classes.items():
        print(f"{kind} ({published}), in the top 50:", *(n for n in names if kinds.get(n) == kind))
    found = [
        (*(kinds.get(n.name.split()[1]) for n in (e.source, e.target)), e.into)
        for e in circuit.edges
    ]
    for edge in edges:
        print(*edge, sep=" -> ", end=": ")
        print(f"rank {found.index(edge) + 1}" if edge in found else "not found")


def main():
    model = bl.load_model("gpt2")
    for title, start in BASELINES.items():
        template = start + " gave a {thing1} to< {name1}| {name2}>"
        print(f"\nThe indirect object, against {title}")
        pairs = suite.pairs(title, template, 8, half=0, swap=False)
        compare(bl.trace(model, pairs), INDIRECT, INDIRECT_EDGES)
    print("\nGreater-than")
    compare(bl.trace(model, greater_than()), GREATER, [("heads", "MLPs", "mlp")])


if __name__ == "__main__":
    main()
