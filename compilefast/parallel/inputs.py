"""Rank 0's inputs are what all ranks compute on, whatever their own seeds have made."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from compilefast.parallel.agreement import Agreement

# By its index: the mark that rank 0 had for a tensor of the conditioning when it sent it, and the tensor.
Sent = dict[int, tuple[object, Tensor]]


def from_first_rank(
    agreement: Agreement,
    subject: Mapping[str, str],
    tensors: Sequence[Tensor],
    marks: Mapping[int, object],
    sent: Sent,
) -> list[Tensor]:
    """Conditioning is sent only when it has changed. Until then it is the same tensor, and is hoisted."""
    is_first = agreement.mesh.has_the_inputs

    def is_missing(index: int) -> bool:
        if index not in sent or index not in marks:
            return True
        mark, held = sent[index]
        if is_first:
            return mark is not marks[index]
        return (held.shape, held.dtype) != (tensors[index].shape, tensors[index].dtype)

    # All memory is taken before the vote, after which the others count on this rank.
    parcels = [_parcel(tensor, is_first) for tensor in tensors]
    needed = set().union(*agreement.vote(subject, list(filter(is_missing, range(len(tensors))))))
    for index in sorted(needed):
        if parcels[index].numel():
            agreement.mesh.broadcast(
                parcels[index].as_strided((parcels[index].numel(),), (1,)).view(torch.uint8)
            )
        if index in marks:
            sent[index] = marks[index], tensors[index] if is_first else parcels[index]
    if is_first:
        return list(tensors)
    return [parcel if index in needed else sent[index][1] for index, parcel in enumerate(parcels)]


def _parcel(tensor: Tensor, is_filled: bool) -> Tensor:
    """Without gaps, and in the same order on every rank."""
    room = torch.empty_like(tensor)
    if not is_filled:
        return room
    is_ready = room.stride() == tensor.stride() and not (tensor.is_conj() or tensor.is_neg())
    return tensor.detach() if is_ready else room.copy_(tensor.detach())
