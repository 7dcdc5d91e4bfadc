# The same four GPUs' worth of work, on one node and spread over two. Run it with --launcher slurm.
name: two-nodes
question: What does crossing the network do to training time?
workloads: [resnet50, transformer]
factors:
  nodes: [1, 2]
fixed: {devices: 4, precision: fp16}
blocks: 10

cpu:
  workloads: [ncf]
  fixed: {devices: 2, interconnect: socket}
