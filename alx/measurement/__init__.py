"""`Measurement`, its sufficient statistics, their pooling over replicas and batches, and confidence intervals."""
