"""Infrastructure shared by `fastneighbors` and `trees`: compilation, SIMD, threads, input and files."""
