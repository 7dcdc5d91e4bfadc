# factorbench run examples/own.yaml
question: What does bf16 do to my own model?
workloads: [own_file.py]
factors:
  precision: [fp32, bf16]
blocks: 5
