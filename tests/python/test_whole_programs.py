"""Programs drawn from seeds train on a GPU that torch's checkpoint just fits, with its results."""

import pytest

from support import whole_programs


#: In 14 and 28 the card is too full for a checksum.
@pytest.mark.parametrize("seed", [*range(10), 14, 28])
def test_program_trains_and_equals_one_reference(seed, gpu):
    assert whole_programs.faults_of(seed) == []
