"""What a run leaves in MLflow for people to read."""

from ..analytics.reader import Reader
from ..analytics.verdict import Verdict


def publish(reader: Reader, verdict: Verdict) -> None:
    """Upload the run's report and summary, and give its experiment the saved chart view."""
