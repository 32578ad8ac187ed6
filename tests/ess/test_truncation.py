import pytest
import torch

import ess
import zoo
from tests.helpers import VARIANTS, assert_near, build, randn

RECURRENT = [
    variant
    for variant in VARIANTS
    if isinstance(build(variant).realize(randn(1, 3, 8)).branches["main"][0], ess.Recurrence)
]


class Fixed(torch.nn.Module):
    """One recurrence, whatever the input. On the identity, it gives its matrix."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def realize(self, x):
        return ess.Realization({"main": (self.op, x)}, lambda mixed: mixed["main"])

    def forward(self, x):
        return self.op.dense() @ x


@pytest.mark.parametrize("variant", RECURRENT)
def test_the_full_rank_changes_nothing_and_a_lower_one_does(variant):
    layer, x = build(variant), randn(2, 20, 8)
    mask = torch.arange(20) >= torch.tensor([[0], [7]])
    whole = layer(x, mask=mask)
    with ess.truncated(layer, layer.realize(x).branches["main"][0].state_size):
        assert_near(layer(x, mask=mask), whole)
    with ess.truncated(layer, 1):
        assert (layer(x, mask=mask) - whole).norm() > 1e-6 * whole.norm()
    assert torch.equal(layer(x, mask=mask), whole)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_it_projects_on_the_top_singular_vectors_and_so_bounds_every_cut(rank):
    (query, key), decay = randn(2, 12, 5), torch.rand(12, 5, dtype=torch.float64)
    layer = Fixed(ess.Recurrence(query[None, None], key[None, None], decay.log()[None, None]))
    with ess.truncated(layer, rank):
        matrix = layer(torch.eye(12, dtype=torch.float64)[None, None])[0, 0]
    whole, state, rows = torch.zeros(5, 12).double(), torch.zeros(5, 12).double(), []
    for t in range(12):
        whole, state = decay[t, :, None] * whole, decay[t, :, None] * state
        whole[:, t] = state[:, t] = key[t]
        rows.append(query[t] @ state)
        top = torch.linalg.svd(whole).U[:, :rank]
        state = top @ top.T @ state
    assert_near(matrix, torch.stack(rows))
    assert ess.tolerance_ess(matrix, tol=1e-9).max() == rank


def test_a_model_without_a_recurrence_is_refused():
    model = zoo.Backbone(["hyena", "attention"], dim=8)
    with pytest.raises(ValueError, match="needs a recurrence"), ess.truncated(model, 2):
        model(torch.randn(1, 5, 8))
