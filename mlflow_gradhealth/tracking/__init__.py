"""All of our dealings with MLflow."""
