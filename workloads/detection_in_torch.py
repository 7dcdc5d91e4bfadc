"""Fits torchvision's detectors, which take lists and return their own losses, to the contract."""

from typing import Any

from torch import Tensor, nn


class Detector(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor, *truth: Tensor) -> Any:
        """Given the boxes, masks and labels, the losses; without them, the detections."""
        images = list(pixels.permute(0, 3, 1, 2) / 255)
        if not truth:
            return self.detector(images)
        targets = [
            {"boxes": boxes[labels > 0], "labels": labels[labels > 0]}
            | ({"masks": masks[labels > 0]} if len(masks) else {})
            for boxes, masks, labels in zip(*truth, strict=True)
        ]
        return self.detector(images, targets)


def total(losses: dict[str, Tensor], _: Tensor) -> Any:
    return sum(losses.values())
