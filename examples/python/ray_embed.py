"""Embeds a folder of photos on a Ray cluster, into the Parquet layout of `tenure embed`.

RAY_ADDRESS names the cluster. All its nodes must have Tenure, and see both folders.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray
import tenure
import timm
import torch
from common import parser, photos, read_photos


class Embed:
    """Each worker holds one, and with it the model on its own device."""

    def __init__(self, model: ray.ObjectRef[tenure.Model], folder: Path, size: int) -> None:
        self.model, self.folder, self.size = ray.get(model), folder, size

    def __call__(self, batch: dict[str, np.ndarray]) -> Iterator[pa.Table]:
        if images := read_photos(self.folder, batch["name"].tolist(), self.size):
            vectors = self.model(np.stack([*images.values()]))
            embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            yield pa.table({"name": [*images], "embedding": embeddings})


def main() -> None:
    options = parser(__doc__, batch=32, size=224, workers=2, gpus=0)
    options.add_argument("folder", type=Path)
    options.add_argument("out", type=Path)
    args = options.parse_args()
    names = photos(args.folder)
    ray.init(runtime_env={"working_dir": str(Path(__file__).resolve().parent)})

    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    # The workers' GPUs may differ from this machine's.
    model = tenure.compile(module, torch.empty(args.batch, 3, args.size, args.size), target="portable")
    ray.data.from_items([{"name": name} for name in names]).map_batches(
        Embed,
        fn_constructor_args=(ray.put(model), args.folder.resolve(), args.size),
        batch_size=args.batch,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        num_cpus=1,
        num_gpus=args.gpus,
    ).write_parquet(str(args.out.resolve()))
    print(tenure.load_features(args.out))


if __name__ == "__main__":
    main()
