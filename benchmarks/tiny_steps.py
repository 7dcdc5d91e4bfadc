"""A torch script whose steps do next to nothing. It prints the shortest time of a step, over runs of 200."""

import time

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(400, 4)), batch_size=2)
seconds = []
for _ in range(50):
    begun = time.perf_counter()
    for (batch,) in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    seconds.append((time.perf_counter() - begun) / len(loader))
print(min(seconds))
