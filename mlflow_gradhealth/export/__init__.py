"""Takes rows from the capture core to the spool, and from there to MLflow and the side store."""
