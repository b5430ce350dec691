import torch

from dist_la.bank.classes import groups_by_class
from dist_la.bank.memory import MemoryBank
from dist_la.runtime.world import World


def test_labels_name_groups_which_only_confident_guesses_join(device):
    rows = torch.tensor([[1, 0], [1, 0.1], [0, 1], [0, 1], [1, 0.2], [0.1, 1], [1, 1], [1, 1]]).to(device)
    classes = torch.tensor([0, 0, 2, 2, -1, -1, -1, -1]).to(device)  # no row has class 1
    bank = MemoryBank(torch.nn.functional.normalize(rows), len(rows), World(device=rows.device))
    groups = groups_by_class(bank, classes, 0.1, 0.95)[0].tolist()
    assert groups[:6] == [0, 0, 2, 2, 0, 2] and len({0, 1, 2, *groups[6:]}) == 5
    classes[0] = 2  # a label holds, wherever its row lies
    assert groups_by_class(bank, classes, 0.1, 0.95)[0, 0] == 2
