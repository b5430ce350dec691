import pytest

from dist_la.data.locations import for_storage, redact


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("https://host/{0..3}.tar", "https://host/{0..3}.tar"),
        ("/disk/me@home/0?.tar", "/disk/me@home/0?.tar"),
        ("https://me:SECRET@host/0.tar?a=SECRET", "https://<redacted>@host/0.tar?<redacted>"),
        ("https://me:SE@CR/ET@host/0.tar", "https://<redacted>@host/0.tar"),
        ("https://host/0.tar?id=me@example.org&signature=SECRET", "https://<redacted>"),
        ("https://me:SECRET?@host/0.tar", "https://<redacted>"),
        ("pipe:curl -H SECRET https://host/0.tar", "pipe:<redacted>"),
    ],
)
def test_secrets_are_redacted(source, shown):
    assert redact(source) == for_storage(source) == shown


def test_schemes_that_reach_a_shell_are_not_stored():
    assert for_storage("gs://bucket/$(touch x).tar") == "gs://<redacted>"
