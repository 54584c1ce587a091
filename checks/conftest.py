from tests.conftest import checkpoint

__all__ = ["checkpoint"]
