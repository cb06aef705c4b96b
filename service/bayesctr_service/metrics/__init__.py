"""Record metrics in each worker and export their totals in the Prometheus text format."""
