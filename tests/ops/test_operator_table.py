from operator_table import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run: python tests/operator_table.py"
