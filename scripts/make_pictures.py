"""Draw configs/pictures/, the samples of the example job."""

from pathlib import Path

import numpy as np
from PIL import Image

from qbisect.demo.pictures import draw

FOLDER = Path(__file__).resolve().parent.parent / "configs" / "pictures"
COUNT, SEED = 32, 3

FOLDER.mkdir(exist_ok=True)
for index, picture in enumerate(draw(COUNT, SEED)):
    Image.fromarray(np.round(picture.transpose(1, 2, 0) * 255).astype(np.uint8)).save(FOLDER / f"{index}.jpg")
