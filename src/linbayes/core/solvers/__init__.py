"""Finding optima and posteriors: closed forms, Newton steps, active sets and EP."""
