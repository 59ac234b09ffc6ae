"""Three small tasks over generated customer messages.

They ask different things of the same kind of text, so their experts really do interfere.
"""

import random

Row = dict[str, str]

_PRODUCTS = {
    "kitchen": ("kettle", "toaster", "blender", "frying pan", "rice cooker", "whisk"),
    "garden": ("lawnmower", "hose", "rake", "wheelbarrow", "hedge trimmer", "spade"),
    "clothing": ("jacket", "scarf", "sweater", "raincoat", "shirt", "dress"),
    "computing": ("laptop", "keyboard", "router", "monitor", "printer", "webcam"),
    "music": ("guitar", "violin", "drum kit", "flute", "piano", "trumpet"),
}
_OPINIONS = {
    True: ("good", "sturdy", "reliable", "lovely", "well made", "worth it"),
    False: ("bad", "flimsy", "faulty", "ugly", "useless", "overpriced"),
}
_PEOPLE = ("sister", "brother", "aunt", "uncle", "neighbour", "friend")


def _message(rng: random.Random) -> tuple[str, dict[str, str]]:
    """A message, and its label in each task."""
    kept, returned = rng.sample(list(_PRODUCTS), 2)
    praises, negated = rng.random() < 0.5, rng.random() < 0.5
    opinion = f"{'not ' if negated else ''}{rng.choice(_OPINIONS[praises])}"
    clauses = [
        f"I kept the {rng.choice(_PRODUCTS[kept])}",
        f"I returned the {rng.choice(_PRODUCTS[returned])}",
        f"my {rng.choice(_PEOPLE)} says it is {opinion}",
    ]
    rng.shuffle(clauses)
    verdict = "happy" if praises != negated else "unhappy"
    return ", ".join(clauses), {"kept": kept, "returned": returned, "verdict": verdict}


TASKS = ("kept", "returned", "verdict")


def generate(task: str, count: int) -> list[Row]:
    """Rows with distinct texts, so that no split of them leaks into another."""
    rng = random.Random(task)
    rows: dict[str, str] = {}
    while len(rows) < count:
        text, labels = _message(rng)
        rows[text] = labels[task]
    return [{"text": text, "label": label} for text, label in rows.items()]
