from tests.store.support import store, store_uri

__all__ = ["store", "store_uri"]
