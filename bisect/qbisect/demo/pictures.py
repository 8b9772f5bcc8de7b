"""Pictures of bright shapes on shaded, noisy backgrounds: what the demo detector is trained and judged on."""

import numpy as np

# A strip, like a conveyor belt: box coordinates span YOLOv5's 640 pixels, at a fraction of the work.
HEIGHT, WIDTH = 48, 640
CLASSES = ("disc", "square", "triangle")


def draw(count: int, seed: int) -> np.ndarray:
    """float32 [count, 3, HEIGHT, WIDTH] in 0..1."""
    return draw_with_boxes(count, seed)[0]


def draw_with_boxes(
    count: int, seed: int, height: int = HEIGHT, width: int = WIDTH
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The same pictures, and for each a row per shape: cx, cy, w, h in pixels, and the class."""
    rng = np.random.default_rng(seed)
    pictures = np.empty((count, 3, height, width), np.float32)
    boxes = [_place_shapes(rng, _paint_background(rng, picture)) for picture in pictures]
    return pictures.clip(0, 1, out=pictures), boxes


def _paint_background(rng: np.random.Generator, picture: np.ndarray) -> np.ndarray:
    ys, xs = (np.linspace(-0.5, 0.5, length) for length in picture.shape[1:])
    across, down = rng.uniform(-0.2, 0.2, (2, 3, 1, 1))
    picture[:] = rng.uniform(0.1, 0.4, (3, 1, 1)) + across * xs + down * ys[:, None]
    picture += rng.normal(0, 0.03, picture.shape)
    return picture


def _place_shapes(rng: np.random.Generator, picture: np.ndarray) -> np.ndarray:
    _, height, width = picture.shape
    ys, xs = np.arange(height)[:, None] + 0.5, np.arange(width) + 0.5
    boxes: list[tuple[float, ...]] = []
    for _ in range(rng.integers(2, 6) + width // 100):
        side = rng.uniform(12, 24)
        cx, cy = rng.uniform(side / 2, [width - side / 2, height - side / 2])
        if any(max(abs(cx - x), abs(cy - y)) < (side + other) / 2 for x, y, other, *_ in boxes):
            continue
        kind = int(rng.integers(len(CLASSES)))
        color = rng.permutation([rng.uniform(0.75, 1), *rng.uniform(0.2, 1, 2)])
        picture[:, _mask(kind, (xs - cx) * 2 / side, (ys - cy) * 2 / side)] = color[:, None]
        boxes.append((cx, cy, side, side, kind))
    return np.array(boxes, np.float32)


def _mask(kind: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x and y run from -1 to 1 across the shape's box."""
    match CLASSES[kind]:
        case "disc":
            return x**2 + y**2 <= 1
        case "square":
            return np.maximum(abs(x), abs(y)) <= 1
        case _:
            return (y <= 1) & (2 * abs(x) <= y + 1)
