"""Text files that list images."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.data.sources.path_lists import as_line
from tests.data.examples import touch


@given(st.lists(st.text("aé \n\r\t\\\"'#\u2028", max_size=5), min_size=1, max_size=4, unique=True))
@example(stems=["", "\\"])  # as a path of Windows, the second would name the first
def test_a_list_holds_any_name(tmp_path_factory, stems):
    names = [f"{stem}x.png" for stem in stems]
    folder = touch(tmp_path_factory.mktemp("named"), *names)
    lines = [as_line(str(folder / name)) for name in names]
    (folder / "list.txt").write_bytes("\n".join(lines).encode())
    assert list(gather(folder / "list.txt")) == names


def test_a_label_after_a_path_is_left_aside(tmp_path):
    names = ["a.png", "b c.png", "d 1.png", "e.png"]
    touch(tmp_path, *names)
    lines = ["a.png 0", '"b c.png"  1 4', "d 1.png\tno defect", "# e.png 1", "e.png"]
    listing = tmp_path / "train.txt"
    listing.write_text("\n".join(lines))
    assert list(gather(listing)) == names

    touch(tmp_path, "meta/val.txt", "val/f.png")
    (tmp_path / "meta/val.txt").write_text("f.png 3")
    assert list(gather(tmp_path / "meta/val.txt")) == ["val/f.png"]

    for line in ("gone.png 0", "a.png copy.png"):
        listing.write_text(line)
        with pytest.raises(UserError, match="Line 1"):
            gather(listing)


def test_a_list_in_a_linked_folder_and_an_empty_list(tmp_path):
    (tmp_path / "set/lists").mkdir(parents=True)
    (tmp_path / "set/a.jpg").touch()
    (tmp_path / "lists").symlink_to(tmp_path / "set/lists")
    listed = tmp_path / "lists/all.txt"
    listed.write_text("../a.jpg")
    assert list(gather(listed).sources()) == [tmp_path / "set/a.jpg"]
    listed.write_text("# none")
    with pytest.raises(UserError, match=r"all\.txt lists no images"):
        gather(listed)
