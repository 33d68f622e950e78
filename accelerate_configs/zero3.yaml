# DeepSpeed ZeRO-3: weights, gradients and optimizer state are split over the ranks. hw.offload=true adds offload.
# Ranks, machines and precision are given on the command line; docs/running.md shows how.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
rdzv_backend: static
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  deepspeed_multinode_launcher: standard
