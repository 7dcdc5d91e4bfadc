# factorbench run examples/commands.yaml (the second needs JAX)
question: What does a wider layer cost in my own scripts?
workloads:
  - name: ddp
    command: [torchrun, --standalone, "--nproc-per-node={devices}", torchrun_script.py, --width, "{width}"]
  - name: jax
    command: ["{python}", jax_script.py, "{width}"]
factors:
  width: [256, 512]
fixed: {devices: 2}
blocks: 5
