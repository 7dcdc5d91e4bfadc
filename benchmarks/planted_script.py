"""A torch script that knows nothing of factorbench: `python planted_script.py PASSES START_UP_SECONDS STEPS`.

A step runs its batch through the model PASSES times and makes one cheap update, so 21 passes take 5% longer than 20.
The script keeps a core busy until START_UP_SECONDS after it began, then takes its steps, and prints how long they took.
"""

import sys
import time


def main() -> None:
    begun = time.perf_counter()
    import torch

    passes, start_up_seconds, steps = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs, targets = torch.randn(128, 256), torch.randn(128, 1)
    while time.perf_counter() < begun + start_up_seconds:
        pass

    begun = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = torch.stack([model(inputs) for _ in range(passes)]).mean(dim=0)
        torch.nn.functional.mse_loss(outputs, targets).backward()
        optimizer.step()
    print(time.perf_counter() - begun)


if __name__ == "__main__":
    main()
