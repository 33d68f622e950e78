# Data parallel: every rank holds the whole model.
# Ranks, machines and precision are given on the command line; docs/running.md shows how.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
rdzv_backend: static
