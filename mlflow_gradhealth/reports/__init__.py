"""SQL reports over the side store: their configuration, schedule, formats and delivery."""
