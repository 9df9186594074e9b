from tests.studies.conftest import weir

__all__ = ["weir"]
