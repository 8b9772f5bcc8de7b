# qbisect run --config configs/rdk_x5.yaml
# With hb_mapper on PATH or in QBISECT_TOOLCHAIN the plan is compiled and measured; without, it is simulated.
hb_config: hb_mapper_model.yaml
metric: sqnr
builds: 4
output: ../qbisect-out
