"""Export google/vit-base-patch16-224 to ONNX, for check_models.py.

benchmarks/run export_vit
"""

import transformers
from catalogue import MODELS_FOLDER, picture
from export_models import export
from networks import FirstOutput


def main() -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(FirstOutput(model).eval(), picture(), MODELS_FOLDER / "vit.onnx")


if __name__ == "__main__":
    main()
