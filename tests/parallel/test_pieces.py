import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_vlm.nn.weights import initialize
from nemo_vlm.parallel.pieces import Placement


class Rank:
    def __init__(self, rank, size):
        self.rank, self.size = lambda: rank, lambda: size


def shares(lengths, dim, ranks, other=3):
    own = sum(-(-length // ranks) for length in lengths.values())
    shape = (own, other) if dim == 0 else (other, own)
    return [
        Placement.shared(torch.zeros(shape), lengths, dim, Rank(r, ranks), 1.0)
        for r in range(ranks)
    ]


def assembled(pieces):
    """And each element must come exactly once."""
    pieces = list(pieces)
    whole = {piece.name: torch.full(piece.shape, torch.nan) for piece in pieces}
    for piece in pieces:
        assert whole[piece.name][piece.region].isnan().all()
        whole[piece.name][piece.region] = piece.data
    assert not any(tensor.isnan().any() for tensor in whole.values())
    return whole


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 600), st.integers(1, 9), st.integers(0, 1), st.integers(1, 4), st.data())
def test_any_division_holds_the_same_weights(first, second, dim, ranks, data):
    lengths = {"gate": first, "up": second}
    alone, divided = shares(lengths, dim, 1), shares(lengths, dim, ranks)
    initialize(alone + divided, seed=5)
    pieces = []
    for placement in divided:  # cut again, anywhere, as the distributed optimizer does
        flat = placement.parameter.view(-1)
        low, high = sorted(data.draw(st.integers(0, len(flat))) for _ in range(2))
        for start, stop in ((0, low), (low, high), (high, len(flat))):
            pieces += placement.pieces(flat[start:stop], start)
    torch.testing.assert_close(assembled(pieces), assembled(alone[0].pieces()), rtol=0, atol=0)
    assert sum(p.parameter.count_nonzero() for p in divided) == 3 * (first + second)


def test_initial_values_follow_the_seed_and_the_name():
    def drawn(name, seed):
        (placement,) = shares({name: 4}, 0, 1)
        initialize([placement], seed)
        return placement.parameter

    assert torch.equal(drawn("a", 0), drawn("a", 0))
    assert not torch.equal(drawn("a", 0), drawn("a", 1))
    assert not torch.equal(drawn("a", 0), drawn("b", 0))
