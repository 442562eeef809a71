"""An order in which requests that share a long prefix meet while it is still cached."""

from itertools import pairwise

from lpp.scheduling.blocks import common
from lpp.scheduling.request import Request

_WORTH = 32  # shared tokens, beyond those that all share


def grouped_by_prefix(requests: list[Request]) -> list[Request]:
    """Arrival order, but with each group at the place of its first member.

    A full sort would also gather prompts that merely start alike. Their responses are alike too,
    and would strain the memory all at once.
    """
    prompts = [tuple(request.tokens) for request in requests]
    order = sorted(range(len(requests)), key=prompts.__getitem__)
    shared = [common(prompts[a], prompts[b]) for a, b in pairwise(order)]
    enough, groups = min(shared, default=0) + _WORTH, [order[:1]]
    for index, count in zip(order[1:], shared, strict=True):
        if count < enough:
            groups.append([])
        groups[-1].append(index)
    return [requests[i] for group in sorted(filter(None, groups), key=min) for i in group]
