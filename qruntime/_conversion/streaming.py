"""Convert a float checkpoint, holding only the few float weights that are being worked on."""

import torch
from torch import Tensor, nn

from qruntime._checkpoints.loader import Loader
from qruntime._conversion.driver import convert_model
from qruntime._model.recipe import Recipe
from qruntime._model.report import Report
from qruntime._model.targets import Target


class Stream:
    """The weights that a conversion fetches from the files. Whoever loads the rest of the model leaves these out."""

    def __init__(self, loader: Loader, recipe: Recipe) -> None:
        self._loader, self._recipe = loader, recipe
        chosen = [t for t in recipe.targets_in(loader.model) if t.why_left is None]
        # Tied weights that are stored twice may differ, which only loading them shows.
        self.targets = {t.name: t for t in chosen if sum(owner.name in loader.entries for owner in t.owners) == 1}
        self.has_every_weight = len(self.targets) == len(chosen)

    @torch.inference_mode(False)
    def convert(self, device: torch.device) -> Report:
        """Once the rest is loaded, the model can run, so this gives exactly what `quantize_model` gives."""

        def read(target: Target) -> Tensor:
            return self._loader.read(target.name, device).tensor if target.name in self.targets else target.weight

        for target in self.targets.values():
            target.replace_weight(nn.Parameter(target.weight.to("meta")))
        return convert_model(self._loader.model, self._recipe, read)
