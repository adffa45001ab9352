from tests.faults.support import proxy, trainer

__all__ = ["proxy", "trainer"]
