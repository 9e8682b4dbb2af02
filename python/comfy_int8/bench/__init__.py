"""Times the operators beside other libraries, for `benchmarks/` and the command line."""
