"""Text that isn't UTF-8 is read by a guess, which is always said."""

import gzip

import pytest

import linbayes as lb
from tests.io.helpers import read, saved
from tests.support import no_warnings

WORDS = {
    "cp932": ["東京", "大阪", "名古屋"],
    "cp949": ["서울", "부산", "대구"],
    "big5": ["臺北", "高雄", "臺中"],
    "gb18030": ["北京", "上海", "广州"],
    "cp1251": ["Москва", "Казань"],
    "cp1250": ["Łódź", "Kraków", "Gdańsk"],
    "cp1252": ["São Paulo"] + ["Lima"] * 40,
    "latin-1": ["Zürich", "Lima"],
}


def text(words):
    return "y,city\n" + "".join(f"{at / 7:.4f},{word}\n" for at, word in enumerate(words))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", WORDS)
def test_a_guess_is_right_and_is_said(encoding, pack, tmp_path):
    words = (WORDS[encoding] * 40)[:41]
    path = saved(tmp_path, pack(text(words).encode(encoding)))
    with pytest.warns(lb.DataWarning, match=f'read as .*"{words[0]}".*encoding='):
        assert read(path, "city") == words
    with no_warnings():
        assert read(path, "city", encoding=encoding) == words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("word", ["é", "+AGE-", "~{<:Ky2;~}", "<meta charset=koi8-r>ж", "\x1b$B"])
def test_unicode_needs_no_guess(encoding, word, tmp_path):
    with no_warnings():
        assert read(saved(tmp_path, text([word, "a"]).encode(encoding)), "city") == [word, "a"]


def test_a_sample_may_end_within_a_character(tmp_path, monkeypatch):
    path = saved(tmp_path, text(["東京"] * 60))
    for size in range(400, 414):
        monkeypatch.setattr("linbayes.io.csv.decode.SAMPLE_BYTES", size)
        with no_warnings():
            assert read(path, "city") == ["東京"] * 60


def test_a_late_byte_that_is_not_utf8_names_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr("linbayes.io.csv.decode.SAMPLE_BYTES", 400)
    path = saved(tmp_path, text(["Lima"] * 99 + ["São Paulo"]).encode("cp1252"))
    with pytest.raises(lb.InputError, match="encoding="):
        read(path, "city")
