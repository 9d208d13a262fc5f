import copy

import torch


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def unchanged(model, before):
    after = model.state_dict()
    return list(after) == list(before) and all(torch.equal(after[k], before[k]) for k in before)
