"""What people look at: the console, figures, the run report and the server app."""
