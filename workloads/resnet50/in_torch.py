"""ResNet-50 v1.5 from torchvision's blocks. At full width it is `torchvision.models.resnet50`."""

from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from factorbench.workloads import resnet50, synthetic
from factorbench.workloads.contract import Setting, Training
from factorbench.workloads.optimizers_in_torch import momentum_sgd


class ResNet(nn.Module):
    def __init__(self, shape: resnet50.Shape) -> None:
        super().__init__()
        channels = shape.width
        layers: list[nn.Module] = [
            nn.Conv2d(3, channels, 7, stride=2, padding=3, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1),
        ]
        for stage, blocks in enumerate(resnet50.STAGES):
            inner, stride = shape.width * 2**stage, 2 if stage else 1
            shortcut = nn.Sequential(nn.Conv2d(channels, 4 * inner, 1, stride, bias=False), nn.BatchNorm2d(4 * inner))
            layers.append(Bottleneck(channels, inner, stride, shortcut))
            channels = 4 * inner
            layers.extend(Bottleneck(channels, inner) for _ in range(blocks - 1))
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, shape.classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2).float() - resnet50.PIXEL_MEAN) / resnet50.PIXEL_DEVIATION
        logits: Tensor = self.layers(images)
        return logits


def build(setting: Setting) -> Training:
    shape = resnet50.SHAPES[setting.size]
    return Training(
        model=ResNet(shape),
        batches=synthetic.pool(setting, partial(resnet50.batch, shape)),
        loss=nn.functional.cross_entropy,
        optimizer=lambda model: momentum_sgd(model, resnet50.MOMENTUM, resnet50.WEIGHT_DECAY),
        learning_rate=partial(resnet50.learning_rate, setting),
    )
