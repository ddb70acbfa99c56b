"""In real runs the report names a planted fault, and finds none in healthy ones."""

import pytest

from tests.report import planted
from tests.report.runs import embedded

pytestmark = pytest.mark.wide


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("planted")


@pytest.mark.parametrize("kind", planted.KINDS)
def test_the_report_names_the_fault_and_no_other(kind, folder):
    workdir, mislabelled = planted.train(folder, kind, seed=2)
    (run,) = embedded(workdir / "report.html")
    assert [finding["kind"] for finding in run["findings"]] == planted.KINDS[kind][2]
    if kind == "phrase":
        assert "course" in run["findings"][0]["title"]
    if kind == "labels":
        named = {x["row"] for x in run["sets"]["training"]["prompts"]["lists"]["suspect"]["shown"]}
        assert named <= set(mislabelled) and len(named) >= 0.75 * len(mislabelled)
