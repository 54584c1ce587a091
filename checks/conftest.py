from tests.conftest import checkpoint

__all__ = ["checkpoint"]

collect_ignore = ["test_clients.py"]  # its programs take longer to install than CI has
