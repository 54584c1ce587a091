import pytest

from checks.served.parrot import parrot


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with parrot(tmp_path_factory.mktemp("parrot")) as started:
        yield started
