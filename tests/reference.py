"""BMM from its equations, in float64 and one row at a time. It shares no code with raymerge."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer


def load_weights(folder):
    model = AutoModel.from_pretrained(folder, dtype=torch.float64)
    return {name: weight.detach().numpy() for name, weight in model.named_parameters()}


def activation_grams(folder, rows):
    model = AutoModel.from_pretrained(folder, dtype=torch.float64)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            seen = inputs[f"{name}.weight"] = []
            module.register_forward_hook(
                lambda _, given, __, seen=seen: seen.append(given[0].flatten(end_dim=-2))
            )
    with torch.no_grad():
        for row in rows:
            text = row["text"] if "text" in row else f"{row['prompt']} {row['answer']}"
            model(**tokenizer(text, row.get("text_pair"), return_tensors="pt"))
    return {name: (torch.cat(seen).T @ torch.cat(seen)).numpy() for name, seen in inputs.items()}


def bmm_task_vectors(base, rows_by_expert, ridge, scale, activation_share=1.0, anchor_scale=1.0):
    """From the average as anchor. `ridge` and `scale` are functions of a tensor's name."""
    start = load_weights(base)
    experts = [load_weights(folder) for folder in rows_by_expert]
    grams = [activation_grams(folder, rows) for folder, rows in rows_by_expert.items()]
    merged = {}
    for name, weight in start.items():
        deltas = [expert[name] - weight for expert in experts]
        merged[name] = anchor = anchor_scale * np.mean(deltas, axis=0)
        if name not in grams[0] or name.startswith("pooler"):
            continue
        blends = [
            activation_share * gram[name] / np.trace(gram[name])
            + (1 - activation_share) * delta.T @ delta / np.sum(delta**2)
            for gram, delta in zip(grams, deltas, strict=True)
        ]
        damping = ridge(name) * np.eye(weight.shape[1])
        # The normal equations, where the product solves for a step from the anchor.
        target = sum(d @ g for d, g in zip(deltas, blends, strict=True)) + anchor @ damping
        merged[name] = scale(name) * np.linalg.solve(sum(blends) + damping, target.T).T
    return start, merged


def assert_matches(weights, start, task_vectors, tolerance=1e-4):
    """Relative to each task vector, which is far stricter than relative to the weight."""
    assert weights.keys() == start.keys()
    for name, expected in task_vectors.items():
        error = np.linalg.norm(weights[name].double().numpy() - start[name] - expected)
        rounding = 2**-23 * np.linalg.norm(start[name])
        assert error <= tolerance * np.linalg.norm(expected) + rounding, name
