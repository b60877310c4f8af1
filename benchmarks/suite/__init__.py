"""What the benchmark scripts share: workloads, peers, and measurement in fresh processes."""
