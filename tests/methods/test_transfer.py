"""Tensors on their way from the object store to a device, and from there to an engine's shards."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from raymerge.evaluation.engines.handover import WAITING_TENSORS, hand_over, received
from raymerge.methods.assembly import transfer
from raymerge.methods.assembly.transfer import Uploader, as_array, one_ahead


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_array_arrives_bit_for_bit(dtype, device, monkeypatch):
    monkeypatch.setattr(transfer, "PINNED_BYTES", 1000)
    tensor = torch.randn(70, 31).to(dtype)
    arrived = Uploader(torch.device(device))(as_array(tensor))
    torch.testing.assert_close(arrived, tensor.to(device), atol=0, rtol=0)


def test_the_next_item_is_made_while_the_caller_has_this_one_and_no_further():
    made = [threading.Event() for _ in range(4)]

    def items():
        for number, event in enumerate(made):
            event.set()
            yield number
        raise KeyError("the maker's own")

    ahead = one_ahead(items())
    assert next(ahead) == 0
    assert made[1].wait(30)
    assert not made[2].is_set()
    assert [next(ahead) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(KeyError, match="maker's own"):
        next(ahead)


def test_every_shard_gets_every_tensor_while_only_a_few_wait():
    weights = {f"w{number}": torch.randn(3, number + 1) for number in range(12)}
    found, waiting, folders = [], [], []

    def read(folder, reader):
        given = {}
        for name, tensor in received(folder, reader):
            given[name] = tensor
            waiting.append(len(list(Path(folder).glob(f"{reader}-*"))))
        return given

    def read_all(folder):
        folders.append(Path(folder))
        with ThreadPoolExecutor(3) as threads:
            found.extend(threads.map(read, [folder] * 3, range(3)))

    hand_over(weights.items(), 3, read_all)
    torch.testing.assert_close(found, [weights] * 3, atol=0, rtol=0)
    assert max(waiting) <= WAITING_TENSORS
    assert not folders[0].exists()


def test_a_failure_on_either_side_ends_the_handover():
    def broken_weights():
        yield "first", torch.ones(1)
        raise ValueError("assembly failed")

    def broken_reader(folder):
        raise RuntimeError("a shard died")

    with pytest.raises(ValueError, match="assembly failed"):
        hand_over(broken_weights(), 1, lambda folder: list(received(folder, 0)))
    with pytest.raises(RuntimeError, match="a shard died"):
        hand_over(((str(n), torch.ones(1)) for n in range(9)), 1, broken_reader)
