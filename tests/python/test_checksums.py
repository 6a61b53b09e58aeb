"""A GPU's checksums notice changed bytes, and bytes that have only moved."""

import pytest
import torch

from recoup._pytorch import checksums

#: Its own checksum, short rows and long rows; with odd bytes, and with a prime as a dimension.
SHAPES = [(4, 8), (8, 32), (61, 511), (29, 29 * 4), (1024, 1024), (129, 1009 * 4)]


def swap(x, first, second):
    x[first], x[second] = x[second].clone(), x[first].clone()
    return x


def flip_bit(x, place):
    x.view(-1).view(torch.uint8)[place] ^= 128
    return x


CHANGES = {
    "first byte": lambda x: flip_bit(x, 0),
    "last byte": lambda x: flip_bit(x, -1),
    "top bits of two words": lambda x: flip_bit(flip_bit(x, 7), 23),
    "columns rolled": lambda x: x.roll(4, 1),
    "rows rolled": lambda x: x.roll(1, 0),
    "two rows swapped": lambda x: swap(x, 0, 2),
    "two elements swapped": lambda x: swap(x, (1, 0), (1, 4)),
    "transposed": lambda x: x.t().contiguous(),
    "negated": lambda x: -x,
}


def checksum_of(x, start=0, take=checksums.checksum):
    """`start` bytes of something else come first in the storage."""
    padded = torch.cat([x.new_ones(start, dtype=torch.uint8), x.view(-1).view(torch.uint8)])
    return take(padded.untyped_storage(), start, padded.nbytes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("take", [checksums.checksum, checksums.column_sums])
def test_every_kind_of_change_shows(take, shape, dtype, device):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    expected = checksum_of(x, 0, take)
    missed = [n for n, f in CHANGES.items() if checksum_of(f(x.clone()), 0, take).equal(expected)]
    assert missed == []


@pytest.mark.parametrize("start", [4, 8])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_bytes_have_the_same_checksum_wherever_they_lie(shape, start, device):
    x = torch.randn(shape, dtype=torch.float16).to(device)
    assert torch.equal(checksum_of(x, start), checksum_of(x))


def test_a_large_tensors_checksum_fits_the_least_allocation(gpu):
    x = torch.zeros(2**22, device=gpu)
    checksums.multipliers(gpu)
    before_bytes = torch.cuda.memory_allocated()
    kept = checksums.checksum(x.untyped_storage(), 0, x.nbytes)
    assert torch.cuda.memory_allocated() - before_bytes == 512 >= kept.nbytes
