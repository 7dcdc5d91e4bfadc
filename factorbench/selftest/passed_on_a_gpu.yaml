# Written by python -m scripts.list_gpu_checks
[]
