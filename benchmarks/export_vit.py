"""Export google/vit-base-patch16-224 to ONNX, for check_models.py.

benchmarks/run export_vit
"""

import torch
import transformers
from catalogue import MODELS_FOLDER, picture
from export_models import OneOutput


def main() -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    ((name, sample),) = picture().items()
    MODELS_FOLDER.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        OneOutput(model, "logits").eval(),
        (torch.from_numpy(sample),),
        MODELS_FOLDER / "vit.onnx",
        input_names=[name],
        output_names=["logits"],
        opset_version=18,
        external_data=False,
    )


if __name__ == "__main__":
    main()
