"""The named links. Each is a public run of nccl-tests' all_reduce_perf, with its out-of-place times."""

from factorbench.links.curve import Link

_POLARIS = "rcc-uchicago/pedramh-profiling:polaris_nccl_metrics.md"
_RTX_4090 = "https://blog.chlc.cc/p/rtx4090-gpudirect-p2p-unlocked"
_RUNS = {
    "nvswitch": ("8 H100 SXM5 on an NVSwitch", 8, "awslabs/awsome-distributed-ai:architectures/aws-batch/README.md"),
    "nvlink": ("4 A100 SXM4 joined by NVLink", 4, _POLARIS),
    "bridge": (
        "2 A40 with an NVLink bridge; large messages only",
        2,
        "eugenesiow/LLM-Insights:infrastructure/hardware/README.md",
    ),
    "rdma-200g": ("16 A100 in 4 nodes, on Slingshot 11", 16, _POLARIS),
    "pcie": ("8 RTX 4090 on PCIe, with peer-to-peer", 8, _RTX_4090),
    "host": ("8 RTX 4090 on PCIe, through host memory", 8, _RTX_4090),
    "host-slow": (
        "2 RTX 2080 Ti on PCIe 3.0, through host memory",
        2,
        "Anthony-Hoo/Anthony-Hoo.github.io:posts/AutoDL_Multi-GPU_Interconnection_Test.md",
    ),
}
"""The machine, the number of GPUs and the source of each run."""

# fmt: off
_MICROSECONDS: dict[int, tuple[float | None, ...]] = {
    #       bytes   nvswitch    nvlink    bridge rdma-200g      pcie      host host-slow
                8: (    12.9,     39.6,     None,   142.18,    38.82,    38.83,    12.25),
            1_024: (   16.43,    45.39,     None,   132.57,     41.7,    44.04,     12.1),
           32_768: (   18.78,    58.44,     None,   183.23,    42.17,    44.18,    24.62),
          262_144: (   20.27,    63.57,     None,   226.42,    119.7,    124.8,    86.04),
        1_048_576: (   28.56,    68.54,     None,   412.68,    216.1,    222.8,    279.5),
        2_097_152: (   43.45,    75.82,     None,   663.86,    321.5,    373.4,    539.6),
        4_194_304: (   55.44,     90.2,     None,   752.79,    478.7,    580.8,   1065.1),
        8_388_608: (   84.29,   116.69,     None,   649.48,    798.6,   1041.8,   2113.2),
       16_777_216: (     124,   195.46,     None,  1090.55,   1472.8,   1972.8,   4209.7),
       33_554_432: (   198.6,   317.64,     None,  2045.76,   2870.3,   3905.6,   8399.7),
       67_108_864: (   326.6,   599.52,     None,   4311.9,     5705,   7907.1,    16801),
      134_217_728: (   592.8,  1119.32,     None,  8776.81,    11382,    16253,    33587),
    1_073_741_824: (    4253,   8106.6,    22661,  70570.3,     None,     None,   268588),
    2_147_483_648: (    None,     None,    45244,     None,     None,     None,     None),
    4_294_967_296: (    None,     None,    90472,     None,     None,     None,     None),
    8_589_934_592: (    None,     None,   180860,     None,     None,     None,     None),
}
"""The time for each size of message, with a column for each of the `_RUNS`. None stands for no measurement."""
# fmt: on


def _measured(column: int, name: str) -> Link:
    machine, devices, source = _RUNS[name]
    seconds = {size: time / 1e6 for size, times in _MICROSECONDS.items() if (time := times[column]) is not None}
    return Link(name, source, machine, devices, tuple(seconds), tuple(seconds.values()))


NAMED = {name: _measured(column, name) for column, name in enumerate(_RUNS)}
