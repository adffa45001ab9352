import importlib.util
import os

# In CI, a missing TensorFlow fails at import.
if importlib.util.find_spec("tensorflow") is None and not os.environ.get("CI"):
    collect_ignore_glob = ["test_*.py"]
