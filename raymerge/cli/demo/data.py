"""Six small tasks on generated sentences, in pairs that ask opposite questions of like ones.

Each expert learns to ignore what its partner attends to, so their average does neither well.
"""

import random
from collections.abc import Callable, Mapping, Sequence

_PRODUCTS = {
    "kitchen": ("kettle", "toaster", "blender", "oven", "fridge", "whisk"),
    "garden": ("shovel", "hose", "rake", "fence", "shed", "spade"),
    "clothing": ("jacket", "scarf", "sweater", "coat", "shirt", "dress"),
    "computing": ("laptop", "keyboard", "router", "monitor", "printer", "tablet"),
    "music": ("guitar", "violin", "drum", "flute", "piano", "trumpet"),
}
_CITIES = {
    "Africa": ("Cairo", "Lagos", "Nairobi", "Accra", "Dakar", "Tunis"),
    "America": ("Lima", "Boston", "Toronto", "Chicago", "Bogota", "Havana"),
    "Asia": ("Tokyo", "Seoul", "Delhi", "Manila", "Bangkok", "Beijing"),
    "Europe": ("Paris", "Rome", "Oslo", "Madrid", "Vienna", "Dublin"),
}
_TRADES = {
    "arts": ("painter", "singer", "poet", "dancer", "actor", "sculptor"),
    "health": ("nurse", "doctor", "dentist", "surgeon", "therapist", "medic"),
    "law": ("judge", "lawyer", "sheriff", "detective", "prosecutor", "attorney"),
    "sport": ("coach", "swimmer", "boxer", "cyclist", "runner", "referee"),
}
#: A sentence, and the labels of the two things in it.
Sentence = tuple[str, str, str]


def _draw_two(rng: random.Random, words: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    """Draw two labels, each with a word that has it."""
    return [(label, rng.choice(words[label])) for label in rng.sample(list(words), 2)]


def _purchase(rng: random.Random) -> Sentence:
    (first, kept), (second, returned) = _draw_two(rng, _PRODUCTS)
    clauses = [f"kept the {kept}", f"{rng.choice(('returned', 'sold'))} the {returned}"]
    return "I " + " and ".join(rng.sample(clauses, 2)), first, second


def _journey(rng: random.Random) -> Sentence:
    (first, end), (second, start) = _draw_two(rng, _CITIES)
    legs = " ".join(rng.sample([f"from {start}", f"to {end}"], 2))
    return f"Book a {rng.choice(('flight', 'seat', 'trip'))} {legs}", first, second


def _call(rng: random.Random) -> Sentence:
    (first, caller), (second, other) = _draw_two(rng, _TRADES)
    verb = rng.choice(("called", "phoned", "invited"))
    voices = (f"The {caller} {verb} the {other}", f"The {other} was {verb} by the {caller}")
    return rng.choice(voices), first, second


#: Each task's sentences, and which of their two labels it asks for.
TASKS: dict[str, tuple[Callable[[random.Random], Sentence], int]] = {
    "kept": (_purchase, 0),
    "returned": (_purchase, 1),
    "destination": (_journey, 0),
    "origin": (_journey, 1),
    "caller": (_call, 0),
    "called": (_call, 1),
}


def generate(task: str, count: int) -> list[dict[str, str]]:
    """Return up to 2,000 rows with distinct texts. A pair has the same ones in each split."""
    make, asked = TASKS[task]
    rng, rows = random.Random(make.__name__), dict[str, str]()
    while len(rows) < count:
        text, *labels = make(rng)
        rows[text] = labels[asked]
    return [{"text": text, "label": label} for text, label in rows.items()]
