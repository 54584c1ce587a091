import pytest

from checks.served.parrot import parrot


@pytest.fixture(scope="package")
def service(site, tmp_path_factory):
    with parrot(site, tmp_path_factory.mktemp("parrot")) as started:
        yield started
