import functools
import http.server
import os
import threading

import pytest

from jaxrl_llm import cli, storage
from tests import tiny
from tests.data.web import serving_rows

ROWS = [{"prompt": f"{n} up"} for n in range(3)]


@pytest.fixture
def site():
    with serving_rows(ROWS) as site:
        yield site


@pytest.fixture
def check(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "_RETRY_SECONDS", [0] * 4, raising=False)

    def check(url, status=0):
        assert cli.main(["check", *tiny.command(model_folder, tmp_path, data__train=url)[3:]]) == status
        return "".join(capsys.readouterr())

    return check


def test_a_passing_fault_is_retried(site, check):
    site.faults = [503, "hang up", 429, "cut"]
    assert "3 rows" in check(site.url) and site.statuses[-1] == 200


@pytest.mark.parametrize(("fault", "status", "tries"), [(503, 1, 5), ("cut", 1, 5), (404, 2, 1), (403, 2, 1)])
def test_an_outage_exits_1_and_a_mistake_2(site, check, fault, status, tries):
    site.faults = [fault] * 9
    said = check(f"{site.url}?token=s3cret", status)
    assert site.url in said and "s3cret" not in said and len(site.requests) == tries


def test_a_file_is_downloaded_once_and_again_when_it_changes(site, check):
    assert all("3 rows" in check(f"{site.url}?id=1&X-Amz-Signature={signature}") for signature in ("a%2Fb", "c"))
    site.rows = ROWS[:2]
    assert "2 rows" in check(f"{site.url}?id=1&X-Amz-Signature=c")
    check(f"{site.url}?id=2&X-Amz-Signature=c")  # another file may have the same ETag
    assert site.statuses == [200, 304, 200, 200] and site.requests[0][0].endswith("?id=1&X-Amz-Signature=a%2Fb")


def test_a_parameter_that_signatures_use_chooses_the_file_where_there_is_no_signature(site, check):
    for policy in "ab":
        check(f"{site.url}?policy={policy}")
    assert site.statuses == [200, 200]


def test_a_file_without_a_version_is_never_taken_from_the_cache(site, check):
    site.has_etag = False
    check(site.url)
    site.rows = ROWS[:2]
    assert "2 rows" in check(site.url)


def test_a_plain_web_server_is_asked_by_date(check, tmp_path):
    statuses = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, status, *_):
            statuses.append(status)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        for count in (3, 3, 4):
            (tmp_path / "rows").write_text('{"prompt": "up"}\n' * count)
            os.utime(tmp_path / "rows", (count, count))
            assert f"{count} rows" in check(f"http://127.0.0.1:{server.server_port}/rows")
        server.shutdown()
    assert statuses == [200, 304, 200]


def test_a_buckets_file_is_read_again_when_it_changes(check, tmp_path):
    for count in (3, 3, 4):
        storage.replace(storage.locate(url := f"memory://{tmp_path.name}/rows"), '{"prompt": "up"}\n' * count)
        assert f"{count} rows" in check(url)


def test_a_full_disk_is_not_the_users_mistake(site, check, tmp_path):
    check(site.url)
    site.rows = ROWS[:2]
    [folder] = (tmp_path / "cache").glob("*/data/*")
    (folder / "partial").symlink_to("/dev/full")
    assert "No space left" in check(site.url, status=1) and "2 rows" in check(site.url)


def test_a_password_is_sent_and_never_shown(site, check):
    said = check(site.url.replace("//", "//me:s3cret%21@"))
    assert site.requests == [("/rows.jsonl", "Basic bWU6czNjcmV0IQ==", 200)]
    said += check(site.url.replace("//", "//me:s3cret/1@"), status=2) + check(f"{site.url}?a=b s3cret", status=2)
    assert "s3cret" not in said


def test_named_sets_may_each_have_a_query(site, check):
    check(f"a={site.url}?columns=x,y&sig=1,b={site.url}?sig=2")
    assert [path for path, *_ in site.requests] == ["/rows.jsonl?columns=x,y&sig=1", "/rows.jsonl?sig=2"]
