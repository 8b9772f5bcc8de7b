"""Boxes with scores and classes, their overlaps, and NMS."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Boxes:
    corners: np.ndarray  # [count, 4]: left, top, right, bottom
    scores: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray | slice) -> "Boxes":
        return Boxes(self.corners[which], self.scores[which], self.classes[which])

    def best_first(self, above: float) -> "Boxes":
        order = np.flatnonzero(self.scores > above)
        return self[order[np.argsort(-self.scores[order], kind="stable")]]

    def suppressed(self, overlap: float, most: int) -> "Boxes":
        """NMS within each class, of boxes that come best first."""
        alive, kept = np.ones(len(self), bool), list[int]()
        while len(kept) < most and alive.any():
            kept.append(best := int(alive.argmax()))
            alive[best] = False
            rivals = np.flatnonzero(alive & (self.classes == self.classes[best]))
            alive[rivals] = iou(self.corners[best, None], self.corners[rivals])[0] <= overlap
        return self[np.array(kept, int)]


def around(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).prod(axis=1)


def shared_areas(corners: np.ndarray, others: np.ndarray) -> np.ndarray:
    width, height = (
        np.minimum.outer(corners[:, at + 2], others[:, at + 2]) - np.maximum.outer(corners[:, at], others[:, at])
        for at in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(corners: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = shared_areas(corners, others)
    return shared / np.maximum(areas(corners)[:, None] + areas(others) - shared, 1e-12)
