"""Work on whole runs: jobs, sweeps, suites, comparing and plotting."""
