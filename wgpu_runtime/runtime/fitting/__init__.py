"""Makes a run fit a budget or the device's limits: cuts its layers up, and streams its weights."""
