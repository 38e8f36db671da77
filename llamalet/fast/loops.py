"""Products written so that torch.compile makes them loops of C++, with no kernel to call."""

from torch import Tensor


def materialised(x: Tensor) -> Tensor:
    """Makes torch.compile store x, and not compute it again inside each loop that reads it."""
    return x.as_strided(x.shape, x.stride())


def vector_product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in fp32, for one token. It runs at the memory's speed."""
    return (materialised(x.float())[..., None, :] * weight).sum(-1)
