import pytest
import torch
import torch.nn.functional as F

from dist_la.bank.screen import screen_for


@pytest.mark.parametrize("dim", [2, 13, 128, 600])
@pytest.mark.parametrize("kind", ["normal", "one-hot", "constant", "positive"])
def test_a_screen_passes_all_that_reach_the_floor_and_little_else_also_after_an_update(dim, kind):
    torch.manual_seed(0)
    noise = torch.randn(3040, dim)
    shapes = {"normal": noise, "one-hot": noise**9, "constant": 1 + 0.001 * noise, "positive": noise.relu()}
    rows, queries = F.normalize(shapes[kind]).split([3000, 40])
    screen = screen_for(rows.flip(0))
    screen.update(torch.arange(3000), rows)
    cosines = rows.double() @ queries.double().T
    floor = cosines.quantile(0.9, dim=0)
    floor[:2] = torch.tensor([-2.0, 1.5])
    passed = torch.zeros_like(cosines, dtype=torch.bool)
    passed.view(-1)[torch.cat(list(screen.passing(queries, floor.float())))] = True
    assert passed[cosines >= floor].all() and not passed[cosines < floor - 0.06].any()
