"""Listing the files in a tar shard."""

import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.data.sources.shards import members
from tests.data.examples import write_shard

FORMATS = [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]
NAMES = st.text("aé /\n", min_size=1, max_size=60).map(lambda text: f"{'d' * 90}/x{text[:30]}.jpg")


@given(st.dictionaries(NAMES, st.binary(max_size=1100), max_size=4), st.sampled_from(FORMATS))
def test_shards_are_listed_as_tarfile_wrote_them(tmp_path_factory, content, form):
    shard = write_shard(tmp_path_factory.getbasetemp() / "any.tar", content, form)
    whole = shard.read_bytes()
    listed = {member.name: whole[member.offset :][: member.size] for member in members(shard)}
    assert listed == content


def test_a_shard_must_end_where_its_file_does(tmp_path):
    shard = write_shard(tmp_path / "0.tar", {"a.jpg": b"a", "b.jpg": b"b"})
    whole = shard.read_bytes()
    for content in (b"", whole[:1024], whole * 2, whole[:1024] + bytes(2**22)):
        shard.write_bytes(content)
        with pytest.raises(UserError, match=r"0\.tar (is cut short|goes on)"):
            gather(shard)
