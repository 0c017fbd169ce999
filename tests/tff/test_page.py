import pytest

from tests.test_docs import ROOT, run_page


@pytest.mark.usefixtures("executor")
def test_the_page_for_tff_users_runs():
    names = run_page(ROOT / "docs/tff.md")
    assert names["fed"].round == 3 and names["metrics"]["aggregator"]["rows_sent"] > 0
