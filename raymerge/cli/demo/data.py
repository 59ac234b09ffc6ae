"""Four small tasks on generated sentences. Each turns on word order, so keywords won't do."""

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
_OPINIONS = {
    "good": ("good", "lovely", "pleasant", "clean", "excellent", "friendly", "charming", "great"),
    "bad": ("bad", "awful", "dirty", "noisy", "terrible", "dull", "rude", "poor"),
}
_PLACES = ("hotel", "cafe", "museum", "hostel", "bar", "park", "theatre", "market", "bakery")


def _draw_two(rng: random.Random, words: Mapping[str, Sequence[str]]) -> tuple[str, str, str]:
    """Draw a label, a word that has it, and a word that has another."""
    label, other = rng.sample(list(words), 2)
    return label, rng.choice(words[label]), rng.choice(words[other])


def _kept_item(rng: random.Random) -> tuple[str, str]:
    label, kept, other = _draw_two(rng, _PRODUCTS)
    clauses = [f"kept the {kept}", f"{rng.choice(('returned', 'sold'))} the {other}"]
    return "I " + " and ".join(rng.sample(clauses, 2)), label


def _destination(rng: random.Random) -> tuple[str, str]:
    label, end, start = _draw_two(rng, _CITIES)
    legs = " ".join(rng.sample([f"from {start}", f"to {end}"], 2))
    return f"Book a {rng.choice(('flight', 'seat', 'trip'))} {legs}", label


def _caller(rng: random.Random) -> tuple[str, str]:
    label, caller, other = _draw_two(rng, _TRADES)
    verb = rng.choice(("called", "phoned", "invited"))
    voices = (f"The {caller} {verb} the {other}", f"The {other} was {verb} by the {caller}")
    return rng.choice(voices), label


def _verdict(rng: random.Random) -> tuple[str, str]:
    label, found, expected = _draw_two(rng, _OPINIONS)
    place = rng.choice(_PLACES)
    forms = (
        f"The {place} is {found}, not {expected}",
        f"The {place} is not {expected} but {found}",
    )
    return rng.choice(forms), label


TASKS: dict[str, Callable[[random.Random], tuple[str, str]]] = {
    "kept-item": _kept_item,
    "destination": _destination,
    "caller": _caller,
    "verdict": _verdict,
}


def generate(task: str, count: int) -> list[dict[str, str]]:
    """Return up to 2,000 rows with distinct texts, so that no split leaks into another."""
    rng = random.Random(task)
    rows: dict[str, str] = {}
    while len(rows) < count:
        text, label = TASKS[task](rng)
        rows[text] = label
    return [{"text": text, "label": label} for text, label in rows.items()]
