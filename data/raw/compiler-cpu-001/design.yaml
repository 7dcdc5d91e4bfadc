# `on` is XLA for TensorFlow and inductor for torch. Every launch compiles from a cold cache.
name: compiler
question: What does a graph compiler save in a step, and how many steps repay its compile time?
workloads: [resnet50:tensorflow, resnet50, transformer, ncf]
factors:
  compiler: [none, on]
fixed: {devices: 1, precision: fp16, size: full}
blocks: 8
seed: 3
timeout: 30m

cpu:
  workloads: [resnet50:tensorflow, ncf]
  fixed: {devices: 1, precision: fp32, size: small}
  blocks: 5
