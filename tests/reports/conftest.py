from tests.store.support import published, store, store_uri

__all__ = ["published", "store", "store_uri"]
