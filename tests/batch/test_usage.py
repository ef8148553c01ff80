import pytest


@pytest.mark.parametrize("line", ["gc store URI", "URI"])
def test_a_usage_error_shows_a_uri_without_its_secret(shell, line):
    printed = shell(line.replace("URI", "s3://key:hush/hush@bucket/store?token=hush"), 2)
    assert "s3://bucket/store" in printed and "hush" not in printed
