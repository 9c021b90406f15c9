"""Each benchmark runs as `python -m tests.benchmarks.NAME`, with one BLAS thread per process."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
