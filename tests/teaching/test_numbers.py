import pytest

import ampteach


@pytest.mark.parametrize("text", ["65520", "2**-24", "0,1", "0", "-0", "nan", "-inf", "1e300"])
def test_each_number_gives_a_table_and_a_chart(text):
    explorer = ampteach.explore("numbers")
    before = explorer.picture.value
    explorer.text.value = text
    assert explorer.status.value.startswith("Read as")
    assert explorer.table.value.count("<tr>") == 6
    assert "base64" in explorer.picture.value and explorer.picture.value != before


def test_bad_text_is_shown_as_text_and_reset_recovers():
    explorer = ampteach.explore("numbers")
    explorer.text.value = "<img src=x>"
    assert "&lt;img src=x&gt;" in explorer.status.value and explorer.picture.value == ""
    explorer.reset_button.click()
    assert "becomes 0 in fp16" in explorer.picture.value
