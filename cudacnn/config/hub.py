"""Models on the Hugging Face hub, and folders that were downloaded from it."""

import contextlib
import json
import re
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, ValidationError, convert

from cudacnn.errors import Failure, InputError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(@\w[\w.-]*)?")
WEIGHTS, SETTINGS = "model.safetensors", "config.json"

# Each backbone recipe's pretrained weights, at the revision whose logits were checked against timm.
BACKBONES = {
    "convnext_tiny": "timm/convnext_tiny.fb_in22k",
    "dinov2_base": "timm/vit_base_patch14_reg4_dinov2.lvd142m",
    "dinov2_small": "timm/vit_small_patch14_reg4_dinov2.lvd142m",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "mobilenetv3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "mobilenetv3_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
}
REVISIONS = {
    "convnext_tiny": "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    "dinov2_base": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "dinov2_small": "c04b5193082a8d5b0c4856c7937384a48136c5de",
    "efficientnet_b0": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "mobilenetv3_large": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "mobilenetv3_small": "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    "resnet18": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet34": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "resnet50": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
RECIPE_OF = {repository: recipe for recipe, repository in BACKBONES.items()}
# timm calls its repositories timm/ARCHITECTURE.TAG.
RECIPE_OF_ARCHITECTURE = {Path(repository).stem: recipe for repository, recipe in RECIPE_OF.items()}


class Normalisation(Struct, frozen=True):
    mean: tuple[float, ...] = ()
    std: tuple[Annotated[float, Meta(gt=0)], ...] = ()


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class ModelSettings(Struct, frozen=True):
    """What we use of timm's config.json."""

    architecture: str | None = None
    pretrained_cfg: Normalisation = Normalisation()

    @property
    def recipe(self) -> str | None:
        """The backbone recipe for the architecture, or else the architecture's own name."""
        return RECIPE_OF_ARCHITECTURE.get(self.architecture or "", self.architecture)


class HubModel(NamedTuple):
    """A model on the hub, named OWNER/MODEL[@REVISION]. Only missing files are downloaded."""

    name: str

    @staticmethod
    def named(name: str) -> "HubModel":
        # A mistyped path is not sent to the hub. A folder called timm is probably the library.
        owner = Path(name).parent
        if not HUB_NAME.fullmatch(name) or (owner.name != "timm" and owner.is_dir()):
            raise InputError(f"`{name}` is neither a file nor a model on the hub")
        return HubModel(name)

    def weights(self) -> Path:
        if path := self._file(WEIGHTS):
            return path
        advice = "convert its weights to safetensors, and give that file as `train.weights`"
        raise InputError(f"`{self.name}` is on the hub, but has no {WEIGHTS}: {advice}")

    def settings(self) -> ModelSettings:
        if recipe := RECIPE_OF.get(self.name):
            return ModelSettings(architecture=recipe, pretrained_cfg=IMAGENET)
        return read_settings(self._file(SETTINGS))

    def _file(self, file: str) -> Path | None:
        """The file's path in the hub's cache, or None if the repository has no such file."""
        from huggingface_hub import constants

        repository, _, revision = self.name.partition("@")
        revision = revision or REVISIONS.get(RECIPE_OF.get(repository, ""), "main")
        # A commit's place in the cache is documented, and looking there saves importing the client.
        folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        if (pinned := folder / "snapshots" / revision / file).is_file():
            return pinned

        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if cached := try_to_load_from_cache(repository, file, revision=revision):
            if isinstance(cached, str):
                return Path(cached)
            if file == SETTINGS:  # the cache remembers that there is none
                return None
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except errors.GatedRepoError:
            advice = "accept its terms on its page, and then log in with `hf auth login`"
            raise InputError(f"`{repository}` is a gated model on the hub: {advice}") from None
        except errors.RepositoryNotFoundError:
            advice = "if it is private, log in with `hf auth login`"
            problem = f"`{repository}` is not a file, and the hub has no model of that name"
            raise InputError(f"{problem}; {advice}") from None
        except errors.RevisionNotFoundError:
            raise InputError(f"`{repository}` has no revision `{revision}` on the hub") from None
        except Exception as error:  # its HTTP client's errors have no common base
            is_unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_unreachable:
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            advice = "download it elsewhere, and give its folder as `train.weights`"
            problem = f"`{repository}` is not in the cache, and cannot be downloaded ({cause})"
            raise Failure(f"{problem}. Check the connection, or {advice}") from error


def downloaded_model(path: Path) -> tuple[Path, ModelSettings] | None:
    """The weights and settings, if the path is a downloaded model's folder or its weights."""
    weights = path / WEIGHTS if path.is_dir() else path
    settings = weights.with_name(SETTINGS)
    is_a_run = (path / "config.yaml").is_file()  # whose weights may have been exported into it
    if weights.name != WEIGHTS or not weights.is_file() or is_a_run:
        return None
    return weights, read_settings(settings if settings.is_file() else None)


def read_settings(path: Path | None) -> ModelSettings:
    if not path:
        return ModelSettings()
    with contextlib.suppress(OSError, ValueError, ValidationError):
        settings = convert(json.loads(path.read_bytes()), ModelSettings, strict=False)
        if len(settings.pretrained_cfg.mean) == len(settings.pretrained_cfg.std):
            return settings
    raise InputError(f"{path} is damaged: the model's mean and deviation cannot be read from it")
