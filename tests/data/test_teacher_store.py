"""The teacher's outputs on disk."""

import numpy as np
import torch

from cmtmae_mm.data.teacher_store import TeacherStore


def test_a_chunk_keeps_its_stored_form_when_a_hole_is_filled(tmp_path):
    attention, features = torch.rand(3, 2, 4), torch.randn(3, 5, 6)
    with_hole = attention.clone()
    with_hole[1] = torch.nan
    store = TeacherStore(tmp_path, rows=3)
    (chunk,) = store.missing()
    store.write(chunk, with_hole, features)
    assert (store.missing(), store.holes()) == ([], [1])

    store.fill_hole(1, attention[1], features[1])
    assert store.holes() == []
    expected = [attention[[2, 1]], features[[2, 1]].half()]
    torch.testing.assert_close(store.read([2, 1]), expected, rtol=0, atol=0)
    stored = np.load(tmp_path / "000000.npy")
    assert stored.dtype == np.dtype([("f0", "f4", (2, 4)), ("f1", "f2", (5, 6))])
