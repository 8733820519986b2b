import re

import pytest

from ..test_programs import MOVIELENS, python


@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs the MovieLens data")
@pytest.mark.slow
def test_deltas_of_a_keyed_table_beat_a_stale_copy_and_shared_rows():
    output = python("examples/raw_ids.py", "--data", MOVIELENS)
    fresh, stale, modulo = map(float, re.findall(r"AUC ([\d.]+)", output))
    assert fresh > max(stale + 0.05, modulo + 0.005)
    assert "'evicted': 0," not in output
