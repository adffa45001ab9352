from tests.faults.support import proxy
from tests.store.support import published, store, store_uri

__all__ = ["proxy", "published", "store", "store_uri"]
