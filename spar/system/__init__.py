"""Files, processes, threads and telemetry."""
